"""Writes a reply of Anthropic's messages."""

import json
from collections.abc import Iterator
from typing import Any

from fixserve.protocol.events import Reasoning, Text, ToolCall, Usage
from fixserve.protocol.paths import Body
from fixserve_patches.gateway.apis.writer import Writer, new_id

# Clients send back only the thinking that has one.
_SIGNATURE = "unsigned"
_REQUIRED: dict[object, Body] = {"thinking": {"signature": ""}, "tool_use": {"input": {}}}


class MessageWriter(Writer):
    def __init__(self, model: object) -> None:
        self._message: dict[str, Any] = {"id": new_id("msg"), "type": "message"}
        self._message |= {"role": "assistant", "model": model, "content": []}
        self._message |= {"stop_reason": None, "stop_sequence": None, "usage": _usage(Usage())}
        self._blocks: list[dict[str, Any]] = []
        self._open = ""
        self._pieces: list[str] = []

    def start(self) -> Iterator[Body]:
        yield {"type": "message_start", "message": self._message}

    def write(self, piece: Text | Reasoning | ToolCall) -> Iterator[Body]:
        if isinstance(piece, ToolCall):
            yield from self._begin("tool_use", id=new_id("toolu"), name=piece.name, input={})
            self._pieces.append(piece.arguments)
            yield self._delta({"type": "input_json_delta", "partial_json": piece.arguments})
            return
        kind = "text" if isinstance(piece, Text) else "thinking"
        if self._open != kind:
            fields = (kind,) if kind == "text" else (kind, "signature")
            yield from self._begin(kind, **dict.fromkeys(fields, ""))
        self._pieces.append(piece.text)
        yield self._delta({"type": f"{kind}_delta", kind: piece.text})

    def still_working(self) -> Iterator[Body]:
        yield {"type": "ping"}

    def end(self, reason: str, stop: str | None, usage: Usage) -> Iterator[Body]:
        yield from self._close()
        has_calls = any(block["type"] == "tool_use" for block in self._blocks)
        usual = "tool_use" if has_calls else "stop_sequence" if stop else "end_turn"
        ending: dict[str, Any] = {"stop_reason": "max_tokens" if reason == "length" else usual}
        ending |= {"stop_sequence": stop if ending["stop_reason"] == "stop_sequence" else None}
        self._message |= ending | {"content": self._blocks, "usage": _usage(usage)}
        yield {"type": "message_delta", "delta": ending, "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def whole(self) -> Body:
        return self._message

    def _begin(self, kind: str, **fields: object) -> Iterator[Body]:
        yield from self._close()
        self._open = kind
        block = {"type": kind, **fields}
        # A copy is filled in, since the event may be encoded only after that.
        self._blocks.append(dict(block))
        yield {
            "type": "content_block_start",
            "index": len(self._blocks) - 1,
            "content_block": block,
        }

    def _delta(self, delta: Body) -> Body:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _close(self) -> Iterator[Body]:
        kind, text, self._open, self._pieces = self._open, "".join(self._pieces), "", []
        if not kind:
            return
        self._blocks[-1] |= {"input": json.loads(text)} if kind == "tool_use" else {kind: text}
        if kind == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}


def _usage(usage: Usage) -> Body:
    """Here the input leaves out what came from the cache."""
    cached = usage.cached or 0
    read = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    return {
        "input_tokens": (usage.prompt or 0) - cached,
        **read,
        "output_tokens": usage.generated or 0,
    }


def completed(reply: Body) -> Body:
    """A server's own event or message. The same object, if it lacks nothing."""
    whole = dict(reply)
    if isinstance(reply.get("content_block"), dict):
        whole["content_block"] = _with_required(reply["content_block"])
    if isinstance(reply.get("content"), list):
        whole["content"] = [*map(_with_required, reply["content"])]
    if isinstance(reply.get("delta"), dict):
        whole["delta"] = completed(reply["delta"])
    if reply.get("stop_sequence") and reply.get("stop_reason") == "end_turn":
        whole["stop_reason"] = "stop_sequence"
    return reply if whole == reply else whole


def _with_required(block: Body) -> Body:
    return {**_REQUIRED.get(block.get("type"), {}), **block}
