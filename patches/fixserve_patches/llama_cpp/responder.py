"""Sends a completion's reply, holding back its start and its end.

The server opens a stream before it has read the grammar, and closes it even on an error.
"""

import json
from typing import Any

from fixserve import ApiError
from fixserve_patches.asgi import send_whole
from fixserve_patches.llama_cpp.exchange import Exchange

_DONE = b"data: [DONE]"


class Responder:
    def __init__(self, send: Any, exchange: Exchange) -> None:
        self._send = send
        self._exchange = exchange
        self._start: dict[str, Any] | None = None
        self._started = False
        self._end = b""
        self._last_event = b""

    async def send(self, message: dict[str, Any]) -> None:
        body = message.get("body", b"")
        if message["type"] == "http.response.start":
            self._start = message
        elif not message.get("more_body"):
            self._end = body
        elif body.startswith(_DONE):
            await self._write(self._usage_event() + body)
        elif body:
            if body.startswith(b"data: "):
                self._last_event = body
            await self._write(body)

    async def finish(self) -> None:
        if self._start is None:
            return
        if (
            not self._started
            and self._end
            and self._start["status"] == 200
            and self._exchange.usage
        ):
            # The server's response model drops the field that it does not know.
            reply = json.loads(self._end)
            details = self._exchange.usage_json()["prompt_tokens_details"]
            reply.get("usage", {})["prompt_tokens_details"] = details
            self._end = json.dumps(reply).encode()
            headers = [h for h in self._start["headers"] if h[0] != b"content-length"]
            self._start["headers"] = [*headers, (b"content-length", b"%d" % len(self._end))]
        await self._write(self._end, more=False)

    async def fail(self, error: ApiError) -> None:
        text = json.dumps(error.body())
        if self._started:
            await self._write(f"data: {text}\n\n".encode(), more=False)
        else:
            await send_whole(self._send, error.status, text)

    def _usage_event(self) -> bytes:
        options = self._exchange.body.get("stream_options")
        wanted = isinstance(options, dict) and options.get("include_usage")
        if not (wanted and self._exchange.usage and self._last_event):
            return b""
        event = json.loads(self._last_event.removeprefix(b"data: "))
        event.update(choices=[], usage=self._exchange.usage_json())
        return f"data: {json.dumps(event)}\n\n".encode()

    async def _write(self, body: bytes, more: bool = True) -> None:
        if not self._started:
            self._started = True
            await self._send(self._start)
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
