"""Puts the pieces of tool calls into a chat's stream, which the server gives only whole calls."""

import secrets
from collections import deque
from collections.abc import Iterator

from fixserve import Chunk, ReplyEditor
from fixserve.protocol.chat_writer import ChatFields
from fixserve.protocol.events import ToolCall
from fixserve.protocol.paths import Body, at, replaced

# This text, which no model can write, goes through the server in place of each piece.
PLACEHOLDER = f"\ue001{secrets.token_hex(8)}"


class StreamedCalls(ReplyEditor):
    """Turns each placeholder in a stream's text into the next of the `pieces`."""

    def __init__(self, pieces: deque[ToolCall]) -> None:
        self._pieces = pieces
        self._fields = ChatFields(is_stream=True)

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        has_calls = self._pieces or self._fields.calls
        if has_calls and at(chunk.json, ("choices", 0)):
            yield chunk.edited(self._with_calls)
        else:
            yield chunk

    def _with_calls(self, event: Body) -> Body:
        choice = dict(event["choices"][0])
        delta = dict(choice.get("delta") or {})
        count = 0
        for name, text in delta.items():
            if isinstance(text, str) and PLACEHOLDER in text:
                count = text.count(PLACEHOLDER)
                delta[name] = text.replace(PLACEHOLDER, "")
        choice["delta"] = delta | self._fields.of([self._pieces.popleft() for _ in range(count)])
        if choice.get("finish_reason"):
            choice["finish_reason"] = self._fields.finish_reason(choice["finish_reason"])
        edited: Body = replaced(event, ("choices", 0), choice)
        return edited
