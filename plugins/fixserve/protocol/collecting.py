"""Joins the pieces of a reply, and holds its ending back for a fix that may have to change it."""

import json
import re
from collections.abc import Iterable

from fixserve.protocol.chunk import Chunk
from fixserve.protocol.events import Event, Finish, Reasoning, Text, ToolCall

# A call is streamed once its arguments have so many characters. Until then it may yet turn out to
# be an example, or be mended, and nobody has waited long.
STREAMED_FROM = 200
# What can be mended only once it is whole is held up to this length. It takes a slow model minutes.
HELD_AT_MOST = 4000
_STRUCTURE = re.compile(r'\\.?|["\[\]{}]', re.S)


def events_in(chunks: Iterable[Chunk]) -> list[Event]:
    """Return the content of these chunks, in order."""
    return [event for chunk in chunks for event in chunk.content]


def joined_text(events: Iterable[Event]) -> str:
    """Return the answer in these events."""
    return "".join(event.text for event in events if isinstance(event, Text))


def joined_reasoning(events: Iterable[Event]) -> str:
    """Return the reasoning in these events."""
    return "".join(event.text for event in events if isinstance(event, Reasoning))


def joined_calls(events: Iterable[Event], is_limited: bool) -> list[ToolCall]:
    """Join the pieces of each call of one choice. If that `is_limited`, a limit has ended it."""
    pieces_by_index: dict[int, list[ToolCall]] = {}
    for event in events:
        if isinstance(event, ToolCall) and event.index is not None:
            pieces_by_index.setdefault(event.index, []).append(event)
    calls = []
    for number, pieces in enumerate(pieces_by_index.values(), start=1):
        name = next((piece.name for piece in pieces if piece.name), "")
        arguments = "".join(piece.arguments for piece in pieces)
        may_be_cut = is_limited and number == len(pieces_by_index)
        if not (arguments or may_be_cut):
            arguments = "{}"
        calls.append(ToolCall(None, name, arguments, id=pieces[0].id))
    return calls


def has_broken_off(call: ToolCall) -> bool:
    """Return whether a joined call's arguments are anything but a JSON object."""
    try:
        # NaN and Infinity are not JSON, and `int` refuses them.
        return not isinstance(json.loads(call.arguments, parse_constant=int), dict)
    except (ValueError, RecursionError):
        return True


def call_as_text(call: ToolCall) -> Text:
    """Stand in for the model's own text of a call, which the server does not pass on."""
    return Text(f"{call.name}({call.arguments}")


class GrowingCall:
    """Joins the pieces of one streamed call, and notices when its JSON closes."""

    def __init__(self, first: ToolCall) -> None:
        self.index = first.index
        self.name = first.name
        self.length = 0
        self.is_closed = False
        self._id = first.id
        self._pieces: list[str] = []
        self._depth = 0
        self._is_in_a_string = False
        self._is_escaped = False

    @property
    def joined(self) -> ToolCall:
        """The call with all of its arguments so far."""
        return ToolCall(None, self.name, "".join(self._pieces), id=self._id)

    def add(self, piece: ToolCall) -> None:
        """Take the next piece, or the first."""
        self.name = self.name or piece.name
        self._pieces.append(piece.arguments)
        self.length += len(piece.arguments)
        start = 1 if self._is_escaped else 0
        self._is_escaped = self._is_escaped and not piece.arguments
        for mark in _STRUCTURE.findall(piece.arguments, start):
            self._is_escaped = mark == "\\"
            if mark == '"':
                self._is_in_a_string = not self._is_in_a_string
            elif mark in "[]{}" and not self._is_in_a_string:
                self._depth += 1 if mark in "[{" else -1
                self.is_closed = self._depth <= 0


class HeldEnding:
    """Passes the chunks of a reply on, but keeps them in `held` while it `is_holding`.

    A subclass says when that is, from the events that it is shown. `finish_reason` stays empty
    for a reply that has failed. The client has `calls_sent` tool calls, the last perhaps in part.
    """

    def __init__(self) -> None:
        self.held: list[Chunk] = []
        self.finish_reason = ""
        self.calls_sent = 0

    @property
    def is_holding(self) -> bool:
        """Return whether the latest chunk, and those that are held, must wait."""
        raise NotImplementedError

    def note(self, event: Event) -> None:
        """Take note of an event of the reply."""

    def add(self, chunk: Chunk) -> list[Chunk]:
        """Take a chunk, and return those that may go on now. A whole reply is always held."""
        if not chunk.has_data:
            return [chunk]
        self.held.append(chunk)
        for event in chunk.content:
            if isinstance(event, Finish) and event.reason:
                self.finish_reason = event.reason
            self.note(event)
        if chunk.is_whole or self.is_holding:
            return []
        released = self.held
        self.held = []
        for event in events_in(released):
            if isinstance(event, ToolCall) and event.index is not None:
                self.calls_sent = max(self.calls_sent, event.index + 1)
        return released

    @property
    def is_limited(self) -> bool:
        """Return whether a limit has ended the reply."""
        return self.finish_reason == "length"

    @property
    def calls(self) -> list[ToolCall]:
        """Return the tool calls that begin in the chunks that are held."""
        events = [event for event in events_in(self.held) if not self._goes_on(event)]
        return joined_calls(events, self.is_limited)

    @property
    def rest_of_sent_call(self) -> list[ToolCall]:
        """Return the pieces that are held of a call whose start the client has."""
        pieces = (event for event in events_in(self.held) if isinstance(event, ToolCall))
        return [ToolCall(0, "", piece.arguments) for piece in pieces if self._goes_on(piece)]

    def _goes_on(self, event: Event) -> bool:
        if not isinstance(event, ToolCall) or event.index is None:
            return False
        return event.index < self.calls_sent
