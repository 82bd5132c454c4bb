"""Ends a stream with an error if one of its calls has never closed."""

from collections.abc import Iterator

from fixserve import Chunk, Exchange, ReplyEditor
from fixserve.errors import BrokenCallError
from fixserve.protocol.collecting import GrowingCall
from fixserve.protocol.events import ToolCall
from fixserve.protocol.openai import Chat


class UnclosedCalls(ReplyEditor):
    """Follows the calls of a chat's stream. The error takes the place of its last mark."""

    def __init__(self) -> None:
        self._calls: dict[tuple[int, int | None], GrowingCall] = {}

    def edit(self, chunk: Chunk) -> Iterator[Chunk]:
        if chunk.is_done:
            if any(call.length and not call.is_closed for call in self._calls.values()):
                chunk = Chunk.of(chunk.dialect.error_event(BrokenCallError()), chunk.dialect)
        elif chunk.mentions(b'"arguments"'):
            for piece in chunk.content:
                if isinstance(piece, ToolCall):
                    key = (piece.choice, piece.index)
                    self._calls.setdefault(key, GrowingCall(piece)).add(piece)
        yield chunk


def fail_unclosed_calls(exchange: Exchange) -> ReplyEditor | None:
    """Return the editor for a chat's stream that may have calls. This is a reply hook."""
    request = exchange.request
    may_have_calls = isinstance(request.dialect, Chat) and request.body.get("tools")
    return UnclosedCalls() if may_have_calls and request.streams else None
