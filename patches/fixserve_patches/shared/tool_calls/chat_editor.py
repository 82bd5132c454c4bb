"""Moves what a reader finds in a chat completion's text into the fields for it."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from fixserve import Chunk, ReplyEditor
from fixserve.protocol.events import Reasoning, Text, ToolCall
from fixserve.protocol.openai import tool_call
from fixserve.protocol.paths import Body, at, replaced
from fixserve_patches.shared.tool_calls.reader import Piece, Reader


class ChatFields:
    """Gives the pieces of one reply as the fields of a message or of its deltas."""

    def __init__(self, *, is_stream: bool) -> None:
        self._is_stream = is_stream
        self.calls = 0

    def of(self, pieces: Iterable[Piece]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for piece in pieces:
            if isinstance(piece, ToolCall):
                fields.setdefault("tool_calls", []).append(self._call(piece))
            elif isinstance(piece, (Text, Reasoning)):
                name = "content" if isinstance(piece, Text) else "reasoning_content"
                fields.setdefault(name, []).append(piece.text)
        return {k: v if k == "tool_calls" else "".join(v) for k, v in fields.items()}

    def _call(self, piece: ToolCall) -> Body:
        call = tool_call(piece.id or f"call_{secrets.token_hex(12)}", piece.name, piece.arguments)
        self.calls += 1
        return {"index": self.calls - 1, **call} if self._is_stream else call


class ChatEditor(ReplyEditor):
    """It leaves the reply alone until it is given a `reader`."""

    def __init__(self, *, is_stream: bool) -> None:
        self.reader: Reader | None = None
        self._fields = ChatFields(is_stream=is_stream)
        self._space = ""
        self._kind: type[Text | Reasoning] = Text
        self.follows_markup = False

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        choice = at(chunk.json, ("choices", 0)) if self.reader else None
        if self.reader is None or not choice:
            yield chunk
            return
        name = "message" if "message" in choice else "delta"
        given, reason = choice.get(name) or {}, choice.get("finish_reason")
        pieces = [*self.reader.feed(given.get("content") or "")]
        pieces += self.reader.finish(is_cut=reason == "length") if reason else ()
        fields = self._fields.of(self._trimmed(pieces, is_last=bool(reason)))
        if "content" in given and "content" not in fields:
            fields["content"] = None if name == "message" and self._fields.calls else ""
        ending = {"finish_reason": "tool_calls"} if reason == "stop" and self._fields.calls else {}
        if (edited := {**choice, name: given | fields, **ending}) == choice:
            yield chunk
        else:
            yield chunk.edited(lambda reply: replaced(reply, ("choices", 0), edited))

    def _trimmed(self, pieces: Iterable[Piece], *, is_last: bool) -> Iterator[Piece]:
        """Space beside markup is the template's, which writes it again."""
        for piece in pieces:
            if not isinstance(piece, (Text, Reasoning)):
                self._space, self.follows_markup = "", True
                yield piece
                continue
            text = piece.text.lstrip() if self.follows_markup else piece.text
            if solid := text.rstrip():
                yield replace(piece, text=self._space + solid)
                self._space, self.follows_markup = "", False
            self._space += text[len(solid) :]
            self._kind = type(piece)
        if is_last and self._space:
            yield self._kind(self._space)
