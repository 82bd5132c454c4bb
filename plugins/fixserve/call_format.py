"""A way of writing tool calls that a plugin adds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CallFormat:
    """Describes tool calls between two marks. With no `closing`, they run to the reply's end.

    `parse` takes the text between the marks, and gives each call's `name` and `arguments`.
    If it raises, that text goes to the client as text.
    """

    opening: str
    closing: str
    parse: Callable[[str], Iterable[Mapping[str, Any]]]
