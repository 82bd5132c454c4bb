"""Checks what a server's own parser made of a reply, in any API, and mends it where it must."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from fixserve import Chunk, ReplyEditor, Request, record
from fixserve.host.activation import call_formats
from fixserve.protocol import sse
from fixserve.protocol.events import Event, Finish, Reasoning, Text, ToolCall
from fixserve_patches.gateway.apis.responses_finishing import is_cut_untold
from fixserve_patches.shared.history.content import is_cut
from fixserve_patches.shared.tool_calls.arguments import check_encodable, retyped
from fixserve_patches.shared.tool_calls.frames import Parser
from fixserve_patches.shared.tool_calls.markup import SECOND_CALL
from fixserve_patches.shared.tool_calls.options import ToolOptions
from fixserve_patches.shared.tool_calls.reader import MarkupReader, Piece, Repaired, Tag
from fixserve_patches.shared.tool_calls.rewriting import OPENINGS, Said, rewritten

# The server has taken the real tags away.
_THINKING = ("\0opens\0", "\0closes\0")


class Recovery(ReplyEditor):
    """Events pass until one may begin a call. What is right is then sent as it came, at the end."""

    def __init__(self, fix_id: str, request: Request, tool_options: ToolOptions) -> None:
        self._request = request
        self._tool_options = tool_options
        self._repaired = partial(record, fix_id, "repaired")
        self._reader = _reader_for(tool_options, self._repaired)
        self._passed: list[Chunk] = []
        self._held: list[Chunk] = []
        self._pieces: list[Piece] = []
        self._kind: type[Event] | None = None
        self._reason = ""
        self._is_calling = False

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        if not (chunk.is_whole or sse.has_data(chunk)):
            yield chunk
            return
        self._held.append(chunk)
        for event in (events := chunk.content):
            self._take(event)
        if chunk.is_whole:
            yield from self.finish()
        elif not (self._is_calling or self._reader.is_holding):
            # An event that opens a block waits for what is in it.
            is_opening = chunk.json.get("type") in OPENINGS
            if events or (len(self._held) == 1 and not is_opening):
                yield from self._held
                self._passed += self._held
                self._held, self._pieces = [], []

    def _take(self, event: Event) -> None:
        if isinstance(event, Finish):
            self._reason = event.reason or self._reason
        elif isinstance(event, ToolCall):
            self._is_calling = True
        elif isinstance(event, Reasoning) and self._kind is Text:
            self._pieces.append(event)
        elif isinstance(event, (Text, Reasoning)):
            was, self._kind = self._kind is Reasoning, type(event)
            tag = _THINKING[was] if was != isinstance(event, Reasoning) else ""
            pieces = [*self._reader.feed(tag + event.text)]
            self._pieces += pieces
            self._is_calling |= any(isinstance(piece, ToolCall) for piece in pieces)

    def finish(self) -> Iterator[bytes]:
        held, self._held = self._held, []
        if not self._reason or not held:  # an error has ended it, or nothing is left
            yield from (c for c in held if c.is_whole or ToolCall not in map(type, c.content))
            return
        is_limited = self._reason == "length" or any(map(self._is_cut_untold, held))
        own = joined_calls((event for chunk in held for event in chunk.content), is_limited)
        # Beside a real call, one in the reasoning was a draft.
        self._pieces += self._reader.finish(is_cut=is_limited or bool(own))
        has_found = any(isinstance(piece, ToolCall) for piece in self._pieces)
        checked = [*self._checked(own)]
        pieces = self._with_one_call(
            [p for p in (*self._pieces, *checked) if not isinstance(p, Tag)]
        )
        if not has_found and [p for p in pieces if isinstance(p, ToolCall)] == own == checked:
            yield from held
            return
        has_calls = any(isinstance(piece, ToolCall) for piece in pieces)
        is_limited |= any(is_cut(call.arguments) for call in own[-1:])
        reason = "length" if is_limited else "tool_calls" if has_calls else "stop"
        yield from rewritten(self._passed, held, pieces, reason)

    def _is_cut_untold(self, chunk: Chunk) -> bool:
        return is_cut_untold(chunk.json.get("response", chunk.json), self._request.body)

    def _checked(self, calls: Sequence[ToolCall]) -> Iterator[Said]:
        for call in calls:
            if is_cut(call.arguments):
                self._repaired("sent a call that broke off as text")
                yield as_text(call)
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

    def _with_one_call(self, pieces: list[Said]) -> list[Said]:
        extra = {id(piece) for piece in [p for p in pieces if isinstance(p, ToolCall)][1:]}
        if not (extra and self._tool_options.single):
            return pieces
        self._repaired(SECOND_CALL)
        return [piece for piece in pieces if id(piece) not in extra]


def _reader_for(tool_options: ToolOptions, repaired: Repaired) -> MarkupReader:
    parser = Parser(tool_options.tools, family="json", added=call_formats())
    return MarkupReader(parser, _THINKING, only_last=True, repaired=repaired)


def calls_in_text(text: str, tool_options: ToolOptions, *, is_limited: bool) -> list[ToolCall]:
    """Return the calls that `Recovery` finds in text that the server's parser has passed over."""
    reader = _reader_for(tool_options, repaired=lambda slip: None)
    pieces = [*reader.feed(text), *reader.finish(is_cut=is_limited)]
    return [piece for piece in pieces if isinstance(piece, ToolCall)]


def as_text(call: ToolCall) -> Text:
    """Stand in for the model's own text of a call, which the server does not pass on."""
    return Text(f"{call.name}({call.arguments}")


def joined_calls(events: Iterable[Event], is_limited: bool) -> list[ToolCall]:
    """Join the pieces of each call. If the reply `is_limited`, a limit has ended it."""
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
