"""The layers of `keep-alive`."""

import asyncio
import time

from fixserve.gateway.backend import Call, Head, Layer, Relay, Sink
from fixserve.protocol import sse
from fixserve_patches.gateway.apis.errors import error_told_by

# Long enough for a refusal to keep its status, and well below the time limits of proxies.
SILENT_SECONDS = 10.0


class KeepAlive(Layer):
    """Runs inside the translated APIs, which turn its comments into events of their own."""

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        if call.body.get("stream") is not True or not call.dialect.limit_names:
            await onward(call, sink)
            return
        stream = _Stream(sink, call)
        beating = asyncio.ensure_future(stream.beat())
        try:
            await onward(call, stream)
        finally:
            beating.cancel()


class KeepAliveDuringRestart(KeepAlive):
    """Covers the time before that, in which a new request waits for the server to start."""

    before_admission = True


class _Stream(Sink):
    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward)
        self._call = call
        self._heard_at = time.monotonic()
        self._has_begun = self._has_ended = False

    async def beat(self) -> None:
        while not self._has_ended:
            if (left := self._heard_at + SILENT_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(left)
                continue
            headers = [("Content-Type", sse.CONTENT_TYPE), ("Cache-Control", "no-cache")]
            await self.begin(Head(200, [*headers, *self._call.state.cors]))
            await self.event(sse.KEEPALIVE)

    async def whole(self, head: Head, data: bytes) -> None:
        self._has_ended = True
        if self._has_begun:
            raise error_told_by(self._call.chunk(data).json, head.status)
        await self.onward.whole(head, data)

    async def begin(self, head: Head) -> None:
        if not self._has_begun:
            self._has_begun = True
            await self.onward.begin(head)

    async def event(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        await self.onward.event(data)
