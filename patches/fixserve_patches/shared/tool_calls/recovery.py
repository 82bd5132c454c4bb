"""Checks what a server's own parser made of a chat completion, and mends it where it must."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from fixserve import Chunk, ReplyEditor, record
from fixserve.host.activation import call_formats
from fixserve.protocol.chat_writer import rewritten_ending
from fixserve.protocol.collecting import HeldEnding, call_as_text, has_broken_off
from fixserve.protocol.events import Event, Output, Reasoning, Text, ToolCall
from fixserve_patches.shared.tool_calls.arguments import check_encodable, retyped
from fixserve_patches.shared.tool_calls.frames import Parser
from fixserve_patches.shared.tool_calls.markup import SECOND_CALL
from fixserve_patches.shared.tool_calls.options import ToolOptions
from fixserve_patches.shared.tool_calls.reader import MarkupReader, Piece, Repaired, Tag

# The server has taken the real tags of the reasoning away, so the reader gets these.
_OPENS_REASONING = "\0opens\0"
_CLOSES_REASONING = "\0closes\0"


class Recovery(HeldEnding, ReplyEditor):
    """Lets events pass until one may begin a call. What is right is then sent as it came."""

    def __init__(self, fix_id: str, tool_options: ToolOptions) -> None:
        super().__init__()
        self._tool_options = tool_options
        self._repaired = partial(record, fix_id, "repaired")
        self._reader = _reader_for(tool_options, self._repaired)
        # The reader has made these of the chunks that are held.
        self._pieces: list[Piece] = []
        self._latest_kind: type[Event] | None = None
        self._is_calling = False

    @property
    def is_holding(self) -> bool:
        return self._is_calling or self._reader.is_holding

    def add(self, chunk: Chunk) -> list[Chunk]:
        passing = super().add(chunk)
        if not self.held:
            self._pieces = []
        return passing

    def note(self, event: Event) -> None:
        if isinstance(event, ToolCall):
            self._is_calling = True
        elif isinstance(event, Reasoning) and self._latest_kind is Text:
            self._pieces.append(event)
        elif isinstance(event, (Text, Reasoning)):
            pieces = list(self._reader.feed(self._tag_before(event) + event.text))
            self._latest_kind = type(event)
            self._pieces += pieces
            if _calls_among(pieces):
                self._is_calling = True

    def edit(self, chunk: Chunk) -> list[Chunk]:
        passing = self.add(chunk)
        return self.finish() if chunk.is_whole else passing

    def finish(self) -> list[Chunk]:
        """Return the chunks that are held, or what takes their place."""
        own = self.calls
        held = self.held
        self.held = []
        if not (self.finish_reason and held):  # an error has ended it, or nothing is left
            return [chunk for chunk in held if chunk.is_whole or not _calls_among(chunk.content)]
        # Beside a real call, one in the reasoning was a draft.
        self._pieces += self._reader.finish(is_cut=self.is_limited or bool(own))
        checked = list(self._checked(own))
        found = [piece for piece in self._pieces if not isinstance(piece, Tag)]
        pieces = self._with_one_call([*found, *checked])
        if not _calls_among(found) and _calls_among(pieces) == own == checked:
            return held
        if self.is_limited or (own and has_broken_off(own[-1])):
            reason = "length"
        else:
            reason = "tool_calls" if _calls_among(pieces) else "stop"
        return rewritten_ending(held, pieces, reason)

    def _tag_before(self, event: Text | Reasoning) -> str:
        was_reasoning = self._latest_kind is Reasoning
        if was_reasoning == isinstance(event, Reasoning):
            return ""
        return _CLOSES_REASONING if was_reasoning else _OPENS_REASONING

    def _checked(self, calls: Sequence[ToolCall]) -> Iterator[Output]:
        for call in calls:
            if has_broken_off(call):
                self._repaired("sent a call that broke off as text")
                yield call_as_text(call)
            else:
                yield self._retyped(call)

    def _retyped(self, call: ToolCall) -> ToolCall:
        try:
            given = json.loads(call.arguments)
            check_encodable(given)
        except (ValueError, RecursionError):
            return call
        arguments = retyped(given, self._tool_options.tools.get(call.name))
        if arguments == given:
            return call
        self._repaired("a call with a mistyped value")
        return replace(call, arguments=json.dumps(arguments, ensure_ascii=False))

    def _with_one_call(self, pieces: list[Output]) -> list[Output]:
        """Return the pieces without any call after the first, if the request wants only one."""
        calls = _calls_among(pieces)
        if len(calls) < 2 or not self._tool_options.single:
            return pieces
        self._repaired(SECOND_CALL)
        return [piece for piece in pieces if piece is calls[0] or not isinstance(piece, ToolCall)]


def calls_in_text(text: str, tool_options: ToolOptions, *, is_limited: bool) -> list[ToolCall]:
    """Return the calls that `Recovery` finds in text that the server's parser has passed over."""
    reader = _reader_for(tool_options, repaired=lambda slip: None)
    return _calls_among([*reader.feed(text), *reader.finish(is_cut=is_limited)])


def _reader_for(tool_options: ToolOptions, repaired: Repaired) -> MarkupReader:
    parser = Parser(tool_options.tools, family="json", added=call_formats())
    tags = (_OPENS_REASONING, _CLOSES_REASONING)
    return MarkupReader(parser, tags, only_last=True, repaired=repaired)


def _calls_among(pieces: Sequence[object]) -> list[ToolCall]:
    return [piece for piece in pieces if isinstance(piece, ToolCall)]
