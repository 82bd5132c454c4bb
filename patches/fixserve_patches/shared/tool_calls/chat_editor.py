"""Moves what a reader finds in a chat completion's text into the fields for it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fixserve import Chunk, ReplyEditor
from fixserve.protocol.chat_writer import ChatFields
from fixserve.protocol.events import Reasoning, Text, ToolCall
from fixserve.protocol.paths import at, replaced
from fixserve_patches.shared.tool_calls.reader import Piece, Reader


class ChatEditor(ReplyEditor):
    """Passes a reply's text through its `reader`. Until it is given one, it changes nothing."""

    def __init__(self, *, is_stream: bool) -> None:
        self.reader: Reader | None = None
        self._fields = ChatFields(is_stream=is_stream)
        self._space = ""
        self._has_text = False
        self._has_called = False
        self._kind: type[Text | Reasoning] = Text
        self.follows_markup = False

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        choice = at(chunk.json, ("choices", 0)) if self.reader else None
        if self.reader is None or not choice:
            yield chunk
            return
        name = "message" if "message" in choice else "delta"
        given = choice.get(name) or {}
        reason = choice.get("finish_reason")
        pieces = list(self.reader.feed(given.get("content") or ""))
        if reason:
            pieces += self.reader.finish(is_cut=reason == "length")
        fields = self._fields.of(self._trimmed(pieces, is_last=bool(reason)))
        if "content" in given and "content" not in fields:
            fields["content"] = None if name == "message" and self._fields.calls else ""
        edited = {**choice, name: given | fields}
        if reason:
            edited["finish_reason"] = self._fields.finish_reason(reason)
        if edited == choice:
            yield chunk
        else:
            yield chunk.edited(lambda reply: replaced(reply, ("choices", 0), edited))

    def _trimmed(self, pieces: Iterable[Piece], *, is_last: bool) -> Iterator[Piece]:
        """Drop whitespace beside markup. It belongs to the template, which writes it again."""
        for piece in pieces:
            self._has_called |= isinstance(piece, ToolCall)
            if isinstance(piece, ToolCall) and self._has_text and self._kind is Text:
                yield piece  # the space around it keeps the texts before and after it apart
                continue
            if not isinstance(piece, (Text, Reasoning)):
                self._space = ""
                self._has_text = False
                self.follows_markup = True
                yield piece
                continue
            text = piece.text.lstrip() if self.follows_markup else piece.text
            stripped = text.rstrip()
            if stripped:
                yield replace(piece, text=self._space + stripped)
                self._space = ""
                self._has_text = True
                self.follows_markup = False
            self._space += text[len(stripped) :]
            self._kind = type(piece)
        if is_last and self._space and not self._has_called:
            yield self._kind(self._space)
