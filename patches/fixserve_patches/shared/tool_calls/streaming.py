"""Sends the arguments of a long call as they are written, and closes them once it is whole."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fixserve.protocol.collecting import STREAMED_FROM
from fixserve.protocol.events import ToolCall
from fixserve_patches.shared.tool_calls.arguments import retyped, types_of
from fixserve_patches.shared.tool_calls.cursor import ParsedCall
from fixserve_patches.shared.tool_calls.options import Schemas

# Held text is read again from its start as it grows. So that the time stays linear, a reading is
# skipped once this many times its length has been read, beyond a free allowance.
_MAX_READINGS = 8
_FREE_CHARACTERS = 2**16
# A reading is also due after a pause that is this many times as long as the last one took.
_PAUSE_FOR_A_READING = 200


class ReadingBudget:
    """Says when text that is held back is worth reading again."""

    def __init__(self) -> None:
        self._characters_read = 0
        self._began = 0.0
        self._due_at = 0.0

    def allows(self, held_length: int) -> bool:
        """Return whether to read now. If so, `note_reading` must follow."""
        self._began = time.perf_counter()
        is_cheap = self._characters_read <= _MAX_READINGS * held_length + _FREE_CHARACTERS
        return is_cheap or self._began >= self._due_at

    def note_reading(self, held_length: int, *, has_moved_on: bool = False) -> None:
        """Count a reading, which has left so much text held."""
        if has_moved_on:
            self._characters_read = 0
        self._characters_read += held_length
        now = time.perf_counter()
        self._due_at = now + (now - self._began) * _PAUSE_FOR_A_READING


def as_event(call: ParsedCall) -> ToolCall:
    """Return the event of a whole call."""
    return ToolCall(None, call.name, json.dumps(call.arguments, ensure_ascii=False), id=call.id)


@dataclass
class _Sent:
    """A call of which the client has these `arguments`."""

    name: str
    arguments: str = ""


class CallStream:
    """Remembers what has been sent of the calls that a reader still holds.

    A streamed call's first piece has its name. The pieces after it have none, and index 0.
    """

    def __init__(self, tools: Schemas) -> None:
        self._tools = tools
        self._sent: list[_Sent] = []

    @property
    def has_begun(self) -> bool:
        return bool(self._sent)

    def progress(self, drafts: Sequence[ParsedCall]) -> Iterator[ToolCall]:
        """Yield what is new in these calls, of which the last may still be growing.

        A call is closed only when enough of later ones follows it to show that it has ended.
        """
        starts = [self._start_of(draft) for draft in drafts]
        later = sum(map(len, starts))
        for place, (draft, start) in enumerate(zip(drafts, starts, strict=True)):
            later -= len(start)
            if draft.name not in self._tools:
                return
            if later < STREAMED_FROM:
                if len(start) >= STREAMED_FROM:
                    yield from self._extend(place, ToolCall(0, draft.name, start, id=draft.id))
                return
            arguments = retyped(draft.arguments, self._tools[draft.name])
            yield from self._extend(place, as_event(ParsedCall(draft.name, arguments, draft.id)))

    def whole(self, call: ParsedCall) -> Iterator[ToolCall]:
        """Yield what the client lacks of the next call. What it has may turn out to be another."""
        event = as_event(call)
        if self._sent and self._goes_on(self._sent[0], event):
            yield from self._extend(0, event)
            del self._sent[0]
        else:
            self.abandon()
            yield event

    def abandon(self) -> None:
        """Leave the call that has been begun open for good."""
        self._sent = []

    def _start_of(self, draft: ParsedCall) -> str:
        """Return a start of the JSON that the call's arguments are sure to have."""
        parameters = self._tools.get(draft.name)
        arguments = dict(draft.arguments)
        last = next(reversed(arguments), "")
        allowed = types_of(parameters, last)
        if isinstance(arguments.get(last), str) and allowed and "string" not in allowed:
            del arguments[last]  # it gets its type once it is whole
        text = json.dumps(retyped(arguments, parameters), ensure_ascii=False)
        return text.rstrip("]}").removesuffix('"')

    def _goes_on(self, sent: _Sent, call: ToolCall) -> bool:
        return sent.name == call.name and call.arguments.startswith(sent.arguments)

    def _extend(self, place: int, call: ToolCall) -> Iterator[ToolCall]:
        if place == len(self._sent):
            self._sent.append(_Sent(call.name, call.arguments))
            yield call
            return
        sent = self._sent[place]
        if self._goes_on(sent, call) and len(call.arguments) > len(sent.arguments):
            more = call.arguments[len(sent.arguments) :]
            sent.arguments = call.arguments
            yield ToolCall(0, "", more)
