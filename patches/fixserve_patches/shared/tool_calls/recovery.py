"""Checks what a server's own parser made of a chat completion, and mends it where it must."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from fixserve import Chunk, ReplyEditor, record
from fixserve.host.activation import call_formats
from fixserve.protocol.chat_writer import rewritten_ending
from fixserve.protocol.collecting import (
    STREAMED_FROM,
    GrowingCall,
    HeldEnding,
    call_as_text,
    has_broken_off,
)
from fixserve.protocol.events import Event, Finish, Output, Reasoning, Text, ToolCall
from fixserve_patches.shared.tool_calls.arguments import check_encodable, retyped
from fixserve_patches.shared.tool_calls.frames import Parser
from fixserve_patches.shared.tool_calls.markup import SECOND_CALL
from fixserve_patches.shared.tool_calls.options import ToolOptions
from fixserve_patches.shared.tool_calls.reader import MarkupReader, Piece, Repaired, Tag

# The server has taken the real tags of the reasoning away, so the reader gets these.
_OPENS_REASONING = "\0opens\0"
_CLOSES_REASONING = "\0closes\0"
STAND_IN_TAGS = (_OPENS_REASONING, _CLOSES_REASONING)


def tag_between(earlier: type[Event] | None, event: Text | Reasoning) -> str:
    """Return what a reader has to get before this event, after one of the `earlier` kind."""
    was_reasoning = earlier is Reasoning
    if was_reasoning == isinstance(event, Reasoning):
        return ""
    return _CLOSES_REASONING if was_reasoning else _OPENS_REASONING


class Recovery(HeldEnding, ReplyEditor):
    """Lets events pass until one may begin a call. What is right is then sent as it came.

    A long call passes up to its last piece. `inner_call` matches the start of a call within a
    value, where the server's parser ends that value too early.
    """

    def __init__(
        self, fix_id: str, tool_options: ToolOptions, inner_call: re.Pattern[str] | None = None
    ) -> None:
        super().__init__()
        self._inner_call = inner_call
        self._tool_options = tool_options
        self._repaired = partial(record, fix_id, "repaired")
        self._reader = _reader_for(tool_options, self._repaired)
        # The reader has made these of the chunks that are held.
        self._pieces: list[Piece] = []
        self._latest_kind: type[Event] | None = None
        self._is_calling = False
        self._own_calls: list[GrowingCall] = []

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
            self._note_own(event)
        elif isinstance(event, Finish) and self._own_calls:
            self._is_calling = True
        elif isinstance(event, Reasoning) and self._latest_kind is Text:
            self._pieces.append(event)
        elif isinstance(event, (Text, Reasoning)):
            pieces = list(self._reader.feed(tag_between(self._latest_kind, event) + event.text))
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
        rest = self.rest_of_sent_call
        held = self.held
        self.held = []
        if not (self.finish_reason and held):  # an error has ended it, or nothing is left
            return [chunk for chunk in held if chunk.is_whole or not _calls_among(chunk.content)]
        # Beside a real call, one in the reasoning was a draft.
        self._pieces += self._reader.finish(is_cut=self.is_limited or bool(self._own_calls))
        sent = [call.joined for call in self._own_calls[: self.calls_sent]]
        is_sent_whole = not sent or not (has_broken_off(sent[-1]) or self._is_cut_short(sent[-1]))
        checked = list(self._checked(own, may_be_calls=is_sent_whole))
        found = [piece for piece in self._pieces if not isinstance(piece, Tag)]
        pieces = self._with_one_call([*found, *checked])
        if is_sent_whole and not _calls_among(found) and _calls_among(pieces) == own == checked:
            return held
        if self.is_limited or not is_sent_whole or (own and has_broken_off(own[-1])):
            reason = "length"
        else:
            reason = "tool_calls" if sent or _calls_among(pieces) else "stop"
        pieces = [*rest, *pieces] if is_sent_whole else pieces
        return rewritten_ending(held, pieces, reason, self.calls_sent)

    def _note_own(self, piece: ToolCall) -> None:
        if not self._own_calls or self._own_calls[-1].index != piece.index:
            self._own_calls.append(GrowingCall(piece))
        call = self._own_calls[-1]
        was_long = call.length >= STREAMED_FROM
        call.add(piece)
        if call.is_closed or call.length < STREAMED_FROM:
            self._is_calling = True
        elif not was_long:
            self._is_calling = not self._may_stream(call)

    def _may_stream(self, call: GrowingCall) -> bool:
        """Return whether a call is sure to be sent, and all that is held before it is right."""
        earlier = [each.joined for each in self._own_calls[:-1]]
        if _calls_among(self._pieces) or (earlier and self._tool_options.single):
            return False
        return call.name in self._tool_options.tools and all(map(self._is_right, earlier))

    def _is_right(self, call: ToolCall) -> bool:
        is_whole = not (has_broken_off(call) or self._is_cut_short(call))
        return is_whole and self._retyped(call) is call

    def _is_cut_short(self, call: ToolCall) -> bool:
        """Return whether a value shows a call, whose closing tag has ended that value."""
        if self._inner_call is None or has_broken_off(call):
            return False
        texts = (value for value in json.loads(call.arguments).values() if isinstance(value, str))
        return any(map(self._inner_call.search, texts))

    def _checked(self, calls: Sequence[ToolCall], *, may_be_calls: bool) -> Iterator[Output]:
        """Yield the calls. Those after one that was cut short may be a part of it."""
        sure = list(takewhile(lambda call: may_be_calls and not self._is_cut_short(call), calls))
        for call in sure:
            if has_broken_off(call):
                self._repaired("sent a call that broke off as text")
                yield call_as_text(call)
            else:
                yield self._retyped(call)
        for call in calls[len(sure) :]:
            self._repaired("sent a call that another one shows as text")
            yield call_as_text(call)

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
        if len(calls) + self.calls_sent < 2 or not self._tool_options.single:
            return pieces
        self._repaired(SECOND_CALL)
        first = None if self.calls_sent else calls[0]
        return [piece for piece in pieces if piece is first or not isinstance(piece, ToolCall)]


def calls_in_text(text: str, tool_options: ToolOptions, *, is_limited: bool) -> list[ToolCall]:
    """Return the calls that `Recovery` finds in text that the server's parser has passed over."""
    reader = _reader_for(tool_options, repaired=lambda slip: None)
    return _calls_among([*reader.feed(text), *reader.finish(is_cut=is_limited)])


def _reader_for(tool_options: ToolOptions, repaired: Repaired) -> MarkupReader:
    parser = Parser(tool_options.tools, family="json", added=call_formats())
    return MarkupReader(parser, STAND_IN_TAGS, only_last=True, repaired=repaired)


def _calls_among(pieces: Sequence[object]) -> list[ToolCall]:
    return [piece for piece in pieces if isinstance(piece, ToolCall)]
