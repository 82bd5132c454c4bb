"""Keeps the text of a call that a limit cuts, in an Anthropic message that is not streamed.

In such a message the server puts {} in place of the arguments that were cut, so the call looks
like a whole one. Its stream has the arguments as far as they got, so the message is made of that.
"""

import json
from typing import Any

from fixserve import Chunk
from fixserve.gateway.backend import Backend, Call, Head, Layer, Relay, Sink
from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.events import ToolCall
from fixserve.protocol.paths import Body, at, objects_in
from fixserve_patches.shared.history.content import is_cut
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.recovery import as_text

_JSON = "application/json; charset=utf-8"
_HEADERS_OF_A_STREAM = ("content-type", "x-accel-buffering")


class WholeMessages(Layer):
    # Inside an attempt, so that a request that is interrupted simply starts over.
    per_attempt = True

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        is_whole_message = isinstance(call.dialect, Anthropic) and not call.request.streams
        if not (is_whole_message and tool_options_of(call.body).tools):
            await onward(call, sink)
            return
        streamed = call.with_field("stream", True)
        if may_be_streamed(self.backend, streamed):
            collected = CollectedMessage(sink, call)
            await onward(streamed, collected)
            if await collected.finish():
                return
        await onward(call, _WithoutAnEmptiedCall(sink, call))


def may_be_streamed(backend: Backend, streamed: Call) -> bool:
    """Return whether a stream can stand in for the whole reply to this request."""
    # The server repeats a prefill in a whole reply, and leaves it out of a stream.
    last_messages = objects_in(streamed.body.get("messages"))[-1:]
    has_a_prefill = any(message.get("role") == "assistant" for message in last_messages)
    return not (has_a_prefill or backend.outlives_client(streamed))


class StreamCollector(Sink):
    """Makes a whole reply of the events of a stream. A refusal of the request passes as it is."""

    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward)
        self._call = call
        self._is_refused = False
        self._head: Head | None = None

    async def whole(self, head: Head, data: bytes) -> None:
        self._is_refused = True
        await self.onward.whole(head, data)

    async def begin(self, head: Head) -> None:
        headers = [pair for pair in head.headers if pair[0].lower() not in _HEADERS_OF_A_STREAM]
        self._head = Head(head.status, [*headers, ("Content-Type", _JSON)])

    async def finish(self) -> bool:
        """Send the reply, or return False if the stream failed, which a whole reply may not."""
        if self._head is None or (reply := self._reply()) is None:
            return self._is_refused
        await self.onward.whole(self._head, json.dumps(reply, separators=(",", ":")).encode())
        return True

    def _reply(self) -> Body | None:
        raise NotImplementedError


class CollectedMessage(StreamCollector):
    """Makes an Anthropic message."""

    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward, call)
        self._message: Body | None = None
        self._ending: Body | None = None
        self._thinking: list[str] = []
        self._text: list[str] = []
        self._calls: dict[int, Body] = {}
        self._arguments: dict[int, list[str]] = {}

    async def event(self, data: bytes) -> None:
        event = self._call.chunk(data).json
        if event.get("type") == "message_start":
            self._message = event["message"]
        elif event.get("type") == "message_delta":
            self._ending = event
        elif at(event, ("content_block", "type")) == "tool_use":
            self._calls[event["index"]] = event["content_block"]
        elif thinking := at(event, ("delta", "thinking")):
            self._thinking.append(thinking)
        elif text := at(event, ("delta", "text")):
            self._text.append(text)
        elif arguments := at(event, ("delta", "partial_json")):
            self._arguments.setdefault(event["index"], []).append(arguments)

    def _reply(self) -> Body | None:
        if self._message is None or self._ending is None:
            return None
        usage = {**self._message["usage"], **self._ending["usage"]}
        message = {**self._message, **self._ending["delta"], "usage": usage}
        message["content"] = self._blocks(is_limited=message["stop_reason"] == "max_tokens")
        return message

    def _blocks(self, *, is_limited: bool) -> list[Body]:
        blocks: list[Body] = []
        if self._thinking:
            thinking = "".join(self._thinking)
            blocks.append({"type": "thinking", "thinking": thinking, "signature": ""})
        if self._text:
            blocks.append({"type": "text", "text": "".join(self._text)})
        for index, block in self._calls.items():
            arguments = "".join(self._arguments.get(index, ()))
            if not (arguments or is_limited):
                arguments = "{}"
            if is_cut(arguments):
                blocks.append(_text_block(block["name"], arguments))
            else:
                blocks.append({**block, "input": json.loads(arguments)})
        return blocks


class _WithoutAnEmptiedCall(Sink):
    """Where there is no stream to tell by, a last call with no arguments at a limit is text."""

    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward)
        self._call = call

    async def whole(self, head: Head, data: bytes) -> None:
        chunk: Chunk = self._call.chunk(data)
        await self.onward.whole(head, chunk.edited(self._edit))

    def _edit(self, message: Body) -> Body:
        blocks: list[Any] = objects_in(message.get("content"))
        if message.get("stop_reason") != "max_tokens" or not blocks:
            return message
        if blocks[-1].get("input") != {}:
            return message
        return {**message, "content": [*blocks[:-1], _text_block(blocks[-1]["name"], "")]}


def _text_block(name: str, arguments: str) -> Body:
    return {"type": "text", "text": as_text(ToolCall(None, name, arguments)).text}
