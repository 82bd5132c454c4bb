"""Describes what a reply says, in any dialect.

`choice` tells the `n` replies to one request apart.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Text:
    """A piece of the answer."""

    text: str
    choice: int = 0


@dataclass(frozen=True)
class Reasoning:
    """A piece of what the model thinks before it answers."""

    text: str
    choice: int = 0


@dataclass(frozen=True)
class ToolCall:
    """A tool call, or a piece of one. The pieces of a call share their `index` and `choice`.

    A piece with no `index` belongs to a call that a later event repeats whole.
    """

    index: int | None
    name: str = ""
    arguments: str = ""
    choice: int = 0
    id: str = field(default="", compare=False)


@dataclass
class Usage:
    """Token counts, each None where it is not told. `prompt` includes those that are `cached`."""

    prompt: int | None = None
    cached: int | None = None
    generated: int | None = None
    # So many of those that were generated are reasoning.
    reasoning: int | None = None


@dataclass(frozen=True)
class Finish:
    """The end of a choice, with "length" if a limit cut it. With no reason, it ends a block."""

    reason: str = ""
    choice: int = 0


@dataclass(frozen=True)
class Error:
    """A failure that the server tells of, in place of a reply or of its rest."""

    message: str
    code: str | None = None


# What the model itself wrote.
Output = Text | Reasoning | ToolCall
Event = Text | Reasoning | ToolCall | Usage | Finish | Error
