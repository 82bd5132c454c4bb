"""Writes a reply of Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Any

from fixserve.errors import BrokenCallError
from fixserve.protocol.anthropic import Anthropic, signatures
from fixserve.protocol.anthropic.request import only_reads
from fixserve.protocol.events import Output, Text, ToolCall
from fixserve.protocol.paths import Body, at
from fixserve.protocol.translation import ReplyWriter, new_id


class MessageWriter(ReplyWriter):
    """Writes the reply to `request`. Each run of text or reasoning, and each call, is a block.

    A client that `knows_cut_calls` is told of one with `max_tokens`, and any other with an error.
    """

    dialect = Anthropic()

    def __init__(
        self,
        model: object,
        request: Body,
        *,
        names_servers_model: bool = False,
        knows_cut_calls: bool = False,
    ) -> None:
        super().__init__(model, names_servers_model=names_servers_model)
        self._id = new_id("msg")
        self._knows_cut_calls = knows_cut_calls
        self._shows_thinking = at(request, ("thinking", "display")) != "omitted"
        # No server can do without a first token, so that is left out here.
        self._is_empty = only_reads(request)
        self._blocks: list[dict[str, Any]] = []
        # These are the type of the block that is open, and the pieces of its text so far.
        self._open_type = ""
        self._pieces: list[str] = []

    def start(self) -> Iterator[Body]:
        ending = {"stop_reason": None, "stop_sequence": None}
        message = self._message([], ending)
        message["usage"]["output_tokens"] = 0
        yield {"type": "message_start", "message": message}

    def write(self, piece: Output) -> Iterator[Body]:
        if self._is_empty:
            return
        if isinstance(piece, ToolCall):
            if piece.name or self._open_type != "tool_use":
                call = {"id": new_id("toolu"), "name": piece.name, "input": {}}
                yield from self._open({"type": "tool_use", **call})
            self._pieces.append(piece.arguments)
            yield self._delta({"type": "input_json_delta", "partial_json": piece.arguments})
        elif isinstance(piece, Text):
            if self._open_type != "text":
                yield from self._open({"type": "text", "text": ""})
            self._pieces.append(piece.text)
            yield self._delta({"type": "text_delta", "text": piece.text})
        else:
            if self._open_type != "thinking":
                yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            self._pieces.append(piece.text)
            if self._shows_thinking:
                yield self._delta({"type": "thinking_delta", "thinking": piece.text})

    def break_off(self) -> Iterator[Body]:
        if not self._knows_cut_calls:
            raise BrokenCallError
        self._pieces = ["{}"]
        yield from self._close()

    def still_working(self) -> Iterator[Body]:
        yield {"type": "ping"}

    def end(self) -> Iterator[Body]:
        yield from self._close()
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Body:
        return self._message(self._blocks, self._ending())

    def _message(self, blocks: list[dict[str, Any]], ending: Body) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": blocks,
            **ending,
            "usage": self._usage(),
        }

    def _ending(self) -> Body:
        if self.finish_reason == "length" or self._is_empty:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if any(block["type"] == "tool_use" for block in self._blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if self.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        """Return the token counts. In this API the input leaves out what came from the cache."""
        cached = self.usage.cached or 0
        return {
            "input_tokens": (self.usage.prompt or 0) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if self._is_empty else self.usage.generated or 0,
        }

    def _open(self, block: Body) -> Iterator[Body]:
        yield from self._close()
        self._open_type = block["type"]
        self._blocks.append(dict(block))
        index = len(self._blocks) - 1
        yield {"type": "content_block_start", "index": index, "content_block": block}

    def _delta(self, delta: Body) -> Body:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _close(self) -> Iterator[Body]:
        if not self._open_type:
            return
        block = self._blocks[-1]
        text = "".join(self._pieces)
        if self._open_type == "tool_use":
            block["input"] = json.loads(text)
        elif self._open_type == "text":
            block["text"] = text
        else:
            signature = signatures.PLAIN if self._shows_thinking else signatures.holding(text)
            block["thinking"] = text if self._shows_thinking else ""
            block["signature"] = signature
            yield self._delta({"type": "signature_delta", "signature": signature})
        self._open_type = ""
        self._pieces = []
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}
