"""What a model's template shows of how it marks reasoning and calls."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from fixserve.protocol.openai import tool_call
from fixserve.protocol.paths import Body
from fixserve_patches.features.history.template import TOOLS, Findings, Render, Template
from fixserve_patches.features.tool_calls import channels, learning
from fixserve_patches.features.tool_calls.arguments import parameters_of
from fixserve_patches.features.tool_calls.learning import ARGUMENTS, SAMPLE_ID, SAMPLE_NAME, TAG
from fixserve_patches.features.tool_calls.reader import MarkupReader, Reader
from fixserve_patches.features.tool_calls.syntax import Call, Gemma, Pythonic, Syntax

_THINK = re.compile(r"</((?:\w+[:|])?think(?::\w+)?)>")
_OTHER_THINKING = (
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_QUESTION: Body = {"role": "user", "content": "Hello"}
_ANSWER = "ProbeAnswer"
# For a template that asks for calls, and renders no earlier ones.
_DESCRIBED = "<tool_call>{}</tool_call>"


@dataclass(frozen=True)
class Markup:
    """`thinking` opens and closes reasoning. `tags` are all that the reader has to see."""

    thinking: tuple[str, str] | None = None
    syntax: Syntax | None = None
    tags: tuple[str, ...] = ()
    has_channels: bool = False

    @property
    def reasons(self) -> bool:
        return self.has_channels or self.thinking is not None

    @property
    def calls(self) -> bool:
        return self.has_channels or self.syntax is not None

    def reader(self, prompt_end: str, tools: Sequence[Body]) -> Reader:
        if self.has_channels:
            return channels.ChannelReader()
        is_open = self.thinking is not None and prompt_end.rstrip().endswith(self.thinking[0])
        syntax = self.syntax if tools else None
        return MarkupReader(self.thinking, is_open, syntax, parameters_of(tools))


def learn_markup(render: Render, source: str) -> Markup:
    """A syntax counts only if it reads back what the template has written."""
    if all(tag in source for tag in channels.SIGNS):
        return Markup(tags=channels.TAGS, has_channels=True)
    thinking = _thinking_in(source + (render([_QUESTION], None) or ""))
    one, two = (_written(render, thinking, count) for count in (1, 2))
    if not one and "<tool_call>" in source:
        one = _DESCRIBED.format(json.dumps({"name": SAMPLE_NAME, "arguments": ARGUMENTS}))
    syntax = next((each for each in _syntaxes(one, two) if _reads(each, one)), None)
    tags = TAG.findall(f"{one} {two}") if syntax else []
    return Markup(thinking, syntax, tuple(dict.fromkeys([*(thinking or ()), *tags])))


def _thinking_in(source: str) -> tuple[str, str] | None:
    if closing := _THINK.search(source):
        return f"<{closing[1]}>", closing[0]
    return next((pair for pair in _OTHER_THINKING if pair[1] in source), None)


def _syntaxes(one: str, two: str) -> Iterator[Syntax]:
    yield from (Gemma(), Pythonic())
    with suppress(ValueError, LookupError, TypeError, re.error):
        yield from learning.candidates(one, two)


def _reads(syntax: Syntax, written: str) -> bool:
    if not (syntax.opening or written.startswith(("{", "["))):
        return False
    try:
        return syntax.read(written, 0, {})[0] == [Call(SAMPLE_NAME, ARGUMENTS)]
    except (ValueError, LookupError):
        return False


def _written(render: Render, thinking: tuple[str, str] | None, count: int) -> str:
    """So many sample calls, without what surrounds any other reply."""
    style = Template(render, Findings(), has_tools=True).style
    names = (f"{SAMPLE_ID[:-1]}{number}" for number in range(count))
    calls = [style.call(tool_call(name, SAMPLE_NAME, json.dumps(ARGUMENTS))) for name in names]
    calling = render([_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}], TOOLS)
    answering = render([_QUESTION, {"role": "assistant", "content": _ANSWER}], TOOLS)
    if not calling or not answering or "first value" not in calling:
        return ""
    before, _, after = answering.partition(_ANSWER)
    text = calling.removeprefix(learning.shared_start(calling, before))
    text = text.removesuffix(learning.shared_end(text, after))
    return (text.rpartition(thinking[1])[2] if thinking else text).strip()
