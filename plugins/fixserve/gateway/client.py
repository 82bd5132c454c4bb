"""The client's end of a request. Writing to it never waits, so a slow reader holds up nobody."""

import asyncio
import time
from collections.abc import AsyncIterable, Awaitable, Iterator
from contextlib import contextmanager

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.gateway.request import RequestState
from fixserve.protocol import sse
from fixserve.protocol.chunk import Chunk, Head
from fixserve.protocol.dialect import Dialect, error_told_by

# Under this key, an aiohttp request holds the CORS headers that the server gives its origin.
CORS = "cors"
MAX_UNREAD_BYTES = 256 * 2**20
MAX_UNREAD_SECONDS = 3600
_NO_LIMIT = 2**30


def error_response(request: web.BaseRequest, error: ApiError, dialect: Dialect) -> web.Response:
    """Return the whole reply that tells of an error of the gateway's own."""
    body = dialect.error_body(error)
    response = web.json_response(body, status=error.status, headers=request.get(CORS))
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


class Client:
    """Writes one reply to the client. `response` is None until something has been sent.

    `status` is that of a reply which has gone out in full, or of the error that ended its stream.
    A client that leaves cancels the task that writes to it, unless the work `goes_on`.
    """

    def __init__(
        self, request: web.BaseRequest, state: RequestState, *, goes_on: bool = False
    ) -> None:
        self._request = request
        self._state = state
        self._goes_on = goes_on
        self.response: web.StreamResponse | None = None
        self.status: int | None = None
        self._head: Head | None = None
        self._written_at = time.monotonic()
        # Once aiohttp has sent a first chunk, later ones skip its layers. Each token pays for them.
        self._transport: asyncio.Transport | None = None
        if request.transport is not None:
            request.transport.set_write_buffer_limits(_NO_LIMIT)

    @property
    def has_begun(self) -> bool:
        """Return whether the status has gone out, so that an error can only be an event."""
        return self.response is not None and self.response.prepared

    async def send(self, reply: AsyncIterable[Chunk]) -> None:
        """Write each chunk of a reply as it comes."""
        async for chunk in reply:
            if chunk.head is None:
                if self._state.on_write or not self._write_at_once(chunk):
                    await self._write(chunk)
            elif chunk.head.is_stream:
                await self._begin(chunk.head)
            else:
                await self._send_whole(chunk.head, chunk)

    async def end(self) -> None:
        """Finish a reply that has gone out in full."""
        assert self.response is not None
        self.status = self.status or self.response.status
        await self._unless_gone(self.response.write_eof())

    async def end_with_error(self, status: int, events: list[bytes]) -> None:
        """Finish a stream with the events of an error. Any other reply is cut off."""
        self.status = status
        if not (self._head and self._head.has_events):
            self._cut_off()
            return
        for event in events:
            await self._write(event)
        await self.end()

    @contextmanager
    def kept_alive(self, seconds: float) -> Iterator[None]:
        """Send a sign of life whenever the stream has been silent for this long."""
        task = asyncio.ensure_future(self._keep_alive(seconds))
        try:
            yield
        finally:
            task.cancel()

    async def wait_until_read(self) -> None:
        """Wait for the client to read the rest, and give up on one that has stopped reading."""
        least_unread = self._unread()
        since = time.monotonic()
        while unread := self._unread():
            if unread < least_unread:
                least_unread = unread
                since = time.monotonic()
            elif time.monotonic() - since > MAX_UNREAD_SECONDS:
                self._cut_off()
                return
            await asyncio.sleep(min(0.002 + (time.monotonic() - since) / 10, 1))

    async def _keep_alive(self, seconds: float) -> None:
        while self._head is None or self._head.has_events:
            left = self._written_at + seconds - time.monotonic()
            if left > 0:
                await asyncio.sleep(left)
                continue
            headers = [("Content-Type", sse.CONTENT_TYPE), ("Cache-Control", "no-cache")]
            await self._begin(Head(200, [*headers, *self._request.get(CORS, ())], is_stream=True))
            # In one piece, so that no event of the reply comes between them.
            writer = self._state.writer
            signs = writer.sign_of_life() if writer else [sse.KEEPALIVE]
            await self._write(b"".join(signs))

    async def _send_whole(self, head: Head, chunk: Chunk) -> None:
        if self._head is not None:  # a sign of life has begun a stream
            raise error_told_by(chunk.json, head.status)
        self._head = head
        self.response = web.Response(status=head.status, headers=head.headers, body=chunk)
        await self._unless_gone(self.response.prepare(self._request))
        await self.end()  # now, and not once all steps have tidied up

    async def _begin(self, head: Head) -> None:
        if self._head is None:
            self._head = head
            self.response = web.StreamResponse(status=head.status, headers=head.headers)
            await self._unless_gone(self.response.prepare(self._request))

    def _write_at_once(self, data: bytes) -> bool:
        """Write straight to the socket, and return whether that was possible."""
        transport = self._transport
        if transport is None or transport.is_closing() or transport.get_write_buffer_size():
            return False
        if data:
            transport.write(b"%x\r\n%s\r\n" % (len(data), data))
            self._written_at = time.monotonic()
        return True

    async def _write(self, data: bytes) -> None:
        assert self.response is not None
        self._written_at = time.monotonic()
        if self._state.on_write:
            self._state.on_write(data)
        if self._unread() > MAX_UNREAD_BYTES:
            self._cut_off()
        await self._unless_gone(self.response.write(data))
        if data and self.response.headers.get("Transfer-Encoding") == "chunked":
            self._transport = self._request.transport

    def _cut_off(self) -> None:
        """Drop the connection, so that half a reply does not look like a whole one."""
        if self._request.transport is not None:
            self._request.transport.abort()

    def _unread(self) -> int:
        transport = self._request.transport
        return transport.get_write_buffer_size() if transport else 0

    async def _unless_gone(self, writing: Awaitable[object]) -> None:
        """Wait for a write. The client's broken connection must not be taken for the child's."""
        try:
            await writing
        except ConnectionError:
            if not self._goes_on:
                raise asyncio.CancelledError from None
