"""Moves what a reader finds in a chat completion's text into the fields for it."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from fixserve import Chunk, ReplyEditor
from fixserve.protocol.events import Reasoning, Text, ToolCall
from fixserve.protocol.openai import tool_call
from fixserve.protocol.paths import Body, at, replaced
from fixserve_patches.features.tool_calls.reader import Piece, Reader


class ChatEditor(ReplyEditor):
    """It leaves the reply alone until it is given a `reader`."""

    def __init__(self) -> None:
        self.reader: Reader | None = None
        self._calls = 0

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        choice = at(chunk.json, ("choices", 0)) if self.reader else None
        if self.reader is None or not choice:
            yield chunk
            return
        name = "message" if "message" in choice else "delta"
        given, reason = choice.get(name) or {}, choice.get("finish_reason")
        pieces = [*self.reader.feed(given.get("content") or "")]
        pieces += self.reader.finish() if reason else ()
        fields = self._fields(pieces, is_stream=name == "delta")
        if "content" in given and "content" not in fields:
            fields["content"] = None if name == "message" and self._calls else ""
        ending = {"finish_reason": "tool_calls"} if reason == "stop" and self._calls else {}
        if (edited := {**choice, name: given | fields, **ending}) == choice:
            yield chunk
        else:
            yield chunk.edited(lambda reply: replaced(reply, ("choices", 0), edited))

    def _fields(self, pieces: Iterable[Piece], *, is_stream: bool) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for piece in pieces:
            if isinstance(piece, (Text, Reasoning)):
                name = "content" if isinstance(piece, Text) else "reasoning_content"
                fields[name] = fields.get(name, "") + piece.text
            else:
                fields.setdefault("tool_calls", []).append(self._call(piece, is_stream))
        return fields

    def _call(self, piece: ToolCall, is_stream: bool) -> Body:
        call = tool_call(f"call_{secrets.token_hex(12)}", piece.name, piece.arguments)
        self._calls += 1
        return {"index": self._calls - 1, **call} if is_stream else call
