"""Asks a server for a chat completion, and writes its reply in another API."""

import json
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from fixserve import ApiError, Chunk
from fixserve.gateway.backend import Call, Head, Relay, Sink, off_loop, with_whole_body
from fixserve.protocol import sse
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.events import Finish, Reasoning, Text, ToolCall, Usage
from fixserve.protocol.paths import Body, at
from fixserve_patches.gateway.apis import TELL_STOP
from fixserve_patches.gateway.apis.errors import error_told_by
from fixserve_patches.gateway.apis.writer import Writer
from fixserve_patches.shared.history.content import is_cut, joined

_CHAT = "/v1/chat/completions"
# The server keeps sending while a call is held back, so `keep-alive` does not see that silence.
QUIET_SECONDS = 5.0


def chat_body(dialect: Dialect, body: Body, own_fields: Collection[str]) -> dict[str, Any]:
    """Fields that are not the API's own, such as `min_p`, are the server's and go on to it."""
    chat = dict(dialect.as_chat(body))
    chat["messages"] = [{**m, "content": joined(m["content"], "\n")} for m in chat["messages"]]
    strict = {tool.get("name") for tool in body.get("tools") or () if tool.get("strict") is True}
    for function in (tool["function"] for tool in chat.get("tools", ())):
        function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
        function["description"] = function.get("description") or ""
        function.pop("strict", None)
        function |= {"strict": True} if function["name"] in strict else {}
    passed = {k: v for k, v in body.items() if k not in own_fields and k != "n" and v is not None}
    usage = {"stream_options": {"include_usage": True}} if body.get("stream") else {}
    return (
        passed
        | {name: value for name, value in chat.items() if value or name == "messages"}
        | usage
    )


def named_tool(name: str) -> Body:
    return {"type": "function", "function": {"name": name}}


def schema_format(described: Body) -> Body:
    schema = {"name": "reply", **{k: v for k, v in described.items() if k != "type"}}
    return {"type": "json_schema", "json_schema": schema}


async def as_chat_call(call: Call, chat: Body) -> Call:
    prefix = call.target.partition(call.route)[0]
    return replace(await with_whole_body(call, chat), target=prefix + _CHAT, route=_CHAT)


async def translate(call: Call, chat: Body, writer: Writer, sink: Sink, onward: Relay) -> None:
    chat_call = await as_chat_call(call, chat)
    await onward(chat_call, translator := _Translator(sink, call, chat_call, writer))
    await translator.finish()


class _Translator(Sink):
    """Calls are held back until they are whole, since agents run what they are given."""

    def __init__(self, onward: Sink, call: Call, chat_call: Call, writer: Writer) -> None:
        super().__init__(onward)
        self._encode = call.dialect.encode
        self._chunk = chat_call.chunk
        self._writer = writer
        self._calls: dict[int | None, list[ToolCall]] = {}
        self._usage = Usage()
        self._reason = ""
        self._stop: str | None = None
        self._sent_at: float | None = None

    async def whole(self, head: Head, data: bytes) -> None:
        if head.status != 200 or (chunk := self._chunk(data)).error:
            raise error_told_by(self._chunk(data).json, head.status)
        await self.onward.whole(head, await off_loop(chunk.is_large, self._as_whole, chunk))

    def _as_whole(self, chunk: Chunk) -> bytes:
        for events in (self._writer.start(), self._read(chunk), self._ending()):
            list(events)
        return json.dumps(self._writer.whole()).encode()

    async def begin(self, head: Head) -> None:
        await self.onward.begin(head)
        await self._send(self._writer.start())

    async def event(self, data: bytes) -> None:
        if (chunk := self._chunk(data)).error:
            raise error_told_by(chunk.json, 500)
        if sse.has_data(chunk):
            await self._send(self._read(chunk))
        if time.monotonic() - (self._sent_at or 0) > QUIET_SECONDS:
            await self._send(self._writer.still_working())

    async def finish(self) -> None:
        if self._sent_at is not None:
            if not self._reason:
                raise ApiError("The reply broke off. Ask again.", status=502)
            await self._send(self._ending())

    async def _send(self, events: Iterator[Body]) -> None:
        for event in events:
            self._sent_at = time.monotonic()
            await self.onward.event(self._encode(event))

    def _read(self, chunk: Chunk) -> Iterator[Body]:
        self._usage = chunk.usage or self._usage
        if isinstance(model := chunk.json.get("model"), str):
            self._writer.note_model(model)
        for event in chunk.content:
            if isinstance(event, ToolCall):
                self._calls.setdefault(event.index, []).append(event)
            elif isinstance(event, (Text, Reasoning)):
                # Space between the pieces of calls does not end them.
                if self._calls and event.text.strip():
                    yield from self._held_calls()
                if not self._calls:
                    yield from self._writer.write(event)
            elif isinstance(event, Finish):
                self._reason, self._stop = event.reason, at(chunk.json, ("choices", 0, TELL_STOP))

    def _held_calls(self) -> Iterator[Body]:
        calls, self._calls = self._calls, {}
        for index, pieces in calls.items():
            name = next((piece.name for piece in pieces if piece.name), "")
            arguments = "".join(piece.arguments for piece in pieces)
            arguments = arguments or ("" if self._reason == "length" else "{}")
            if is_cut(arguments):
                yield from self._writer.write(Text(f"{name}({arguments}"))
            else:
                yield from self._writer.write(ToolCall(index, name, arguments))

    def _ending(self) -> Iterator[Body]:
        yield from self._held_calls()
        yield from self._writer.end(self._reason, self._stop, self._usage)
