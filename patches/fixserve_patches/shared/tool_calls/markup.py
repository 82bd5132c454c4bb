"""Learns from a model's template how the model marks its reasoning and its tool calls."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from fixserve import CallFormat, record
from fixserve.host.activation import call_formats
from fixserve.protocol.events import ToolCall
from fixserve.protocol.openai import tool_call
from fixserve.protocol.paths import Body
from fixserve_patches.shared.history.template import TOOLS, Findings, Render, Template
from fixserve_patches.shared.tool_calls import channels, learning
from fixserve_patches.shared.tool_calls.cursor import Cursor, NoCallError
from fixserve_patches.shared.tool_calls.frames import Parser
from fixserve_patches.shared.tool_calls.learning import (
    ARGUMENTS,
    SAMPLE_ID_PREFIX,
    SAMPLE_NAME,
    TAG,
)
from fixserve_patches.shared.tool_calls.options import ToolOptions
from fixserve_patches.shared.tool_calls.reader import MarkupReader, Piece, Reader
from fixserve_patches.shared.tool_calls.syntax import ParsedCall, Pythonic, Syntax

_THINK = re.compile(r"</((?:\w+[:|])?think(?::\w+)?)>")
_OTHER_THINKING = (
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_QUESTION: Body = {"role": "user", "content": "Hello"}
_ANSWER = "ProbeAnswer"
SECOND_CALL = "left out a call after the first, as the request asks for one"
# This stands for the sample of a template that asks for calls, but renders no earlier ones.
_DESCRIBED = "<tool_call>{}</tool_call>"


@dataclass(frozen=True)
class Markup:
    """Says how one model marks reasoning and tool calls.

    `thinking` are the tags that open and close reasoning. Its calls are of a known `family`, or
    else may have a `syntax` that was learnt. `tags` are all those that the reader has to see.
    """

    thinking: tuple[str, str] | None = None
    family: str | None = None
    syntax: Syntax | None = None
    tags: tuple[str, ...] = ()

    @property
    def has_channels(self) -> bool:
        return self.family == "channels"

    @property
    def reasons(self) -> bool:
        return self.has_channels or self.thinking is not None

    @property
    def calls(self) -> bool:
        return bool(self.family or self.syntax)

    def is_reasoning_after(self, prompt_end: str) -> bool:
        """Return whether a prompt with this ending has already opened the reasoning."""
        return self.thinking is not None and prompt_end.rstrip().endswith(self.thinking[0])

    def reader(
        self, fix_id: str, prompt_end: str, tool_options: ToolOptions, own: CallFormat | None = None
    ) -> Reader:
        """Return a reader for one reply. `own` is the server's own parser of tool calls."""
        parser = None
        if tool_options.tools or (own and not tool_options.forbids):
            parser = Parser(tool_options.tools, self.family, own, self.syntax, call_formats())
        reader: Reader
        if self.has_channels:
            reader = channels.ChannelReader(tool_options.tools)
        else:
            reader = MarkupReader(
                parser,
                self.thinking,
                is_reasoning=self.is_reasoning_after(prompt_end),
                repaired=partial(record, fix_id, "repaired"),
            )
        return _OneCall(reader, fix_id) if tool_options.single else reader


@dataclass
class _OneCall:
    """Passes on what a reader finds, but no tool call after the first."""

    reader: Reader
    fix_id: str
    has_called: bool = False

    def feed(self, text: str) -> Iterator[Piece]:
        return filter(self._keeps, self.reader.feed(text))

    def finish(self, *, is_cut: bool) -> Iterator[Piece]:
        return filter(self._keeps, self.reader.finish(is_cut=is_cut))

    def _keeps(self, piece: Piece) -> bool:
        if not isinstance(piece, ToolCall):
            return True
        if self.has_called:
            record(self.fix_id, "repaired", SECOND_CALL)
            return False
        self.has_called = True
        return True


def learn_markup(render: Render, source: str) -> Markup:
    """Return the markup of the template with this `source`, by rendering sample calls.

    A syntax counts only if it reads back what the template has written.
    """
    if all(tag in source for tag in channels.SIGNS):
        return Markup(family="channels", tags=channels.TAGS)
    thinking = _thinking_tags_in(source + (render([_QUESTION], None) or ""))
    one = _sample_calls(render, thinking, count=1)
    two = _sample_calls(render, thinking, count=2)
    if not one and "<tool_call>" in source:
        one = _DESCRIBED.format(json.dumps({"name": SAMPLE_NAME, "arguments": ARGUMENTS}))
    family = _family_of(one)
    syntaxes = () if family else _syntaxes(one, two)
    syntax = next((each for each in syntaxes if _reads_back(each, one)), None)
    tags = TAG.findall(f"{one} {two}") if family or syntax else []
    return Markup(thinking, family, syntax, tuple(dict.fromkeys([*(thinking or ()), *tags])))


def _family_of(written: str) -> str | None:
    """Return the known family whose reader gets the sample call out of this text, if any."""
    cursor = Cursor(written, 0, len(written), is_whole=True)
    try:
        found = Parser({SAMPLE_NAME: {}}).read(cursor, may_be_bare=True)
    except NoCallError:
        return None
    is_read = [(call.name, call.arguments) for call in found.calls] == [(SAMPLE_NAME, ARGUMENTS)]
    is_listed = found.family != "list" or written.startswith("[TOOL_CALLS]")
    return found.family if is_read and is_listed and cursor.is_at_the_end() else None


def _thinking_tags_in(source: str) -> tuple[str, str] | None:
    if closing := _THINK.search(source):
        return f"<{closing[1]}>", closing[0]
    return next((pair for pair in _OTHER_THINKING if pair[1] in source), None)


def _syntaxes(one: str, two: str) -> Iterator[Syntax]:
    yield Pythonic()
    with suppress(ValueError, LookupError, TypeError, re.error):
        yield from learning.candidates(one, two)


def _reads_back(syntax: Syntax, written: str) -> bool:
    if not syntax.opening:
        return False
    try:
        return syntax.read(written, 0, {})[0] == [ParsedCall(SAMPLE_NAME, ARGUMENTS)]
    except (ValueError, LookupError):
        return False


def _sample_calls(render: Render, thinking: tuple[str, str] | None, count: int) -> str:
    """Return how the template writes `count` calls, without what surrounds any other reply."""
    style = Template(render, Findings(), has_tools=True).style
    ids = [f"{SAMPLE_ID_PREFIX}{number}" for number in range(count)]
    calls = [style.call(tool_call(each, SAMPLE_NAME, json.dumps(ARGUMENTS))) for each in ids]
    calling = render([_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}], TOOLS)
    answering = render([_QUESTION, {"role": "assistant", "content": _ANSWER}], TOOLS)
    if not calling or not answering or "first value" not in calling:
        return ""
    before, _, after = answering.partition(_ANSWER)
    text = calling.removeprefix(learning.shared_start(calling, before))
    text = text.removesuffix(learning.shared_end(text, after))
    return (text.rpartition(thinking[1])[2] if thinking else text).strip()
