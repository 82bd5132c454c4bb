"""The client's end of an exchange. Writing to it never waits, so a slow reader holds up nobody."""

import asyncio
import time
from collections.abc import Awaitable

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.gateway.call import Head, Sink
from fixserve.protocol.dialect import Dialect

# The key under which a request holds the CORS headers that the server gives its origin.
CORS = "cors"
MAX_UNREAD_BYTES = 256 * 2**20
MAX_UNREAD_SECONDS = 3600
_NO_LIMIT = 2**30


def error_response(request: web.BaseRequest, error: ApiError, dialect: Dialect) -> web.Response:
    body = dialect.error_body(error)
    response = web.json_response(body, status=error.status, headers=request.get(CORS))
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


class Client(Sink):
    """The last sink, which writes to the client. `response` is None until it has sent something.

    `status` is that of a reply which has gone out in full, or of the error that ended its stream.
    A client that leaves cancels the task that writes to it, unless the work `goes_on`.
    """

    def __init__(self, request: web.BaseRequest, *, goes_on: bool = False) -> None:
        self._request = request
        self._goes_on = goes_on
        self.response: web.StreamResponse | None = None
        self.gets_events = True
        self.status: int | None = None
        # Once aiohttp has sent a first chunk, later ones skip its layers. Each token pays for them.
        self._open: asyncio.Transport | None = None
        if request.transport is not None:
            request.transport.set_write_buffer_limits(_NO_LIMIT)

    async def whole(self, head: Head, data: bytes) -> None:
        self.response = web.Response(status=head.status, headers=head.headers, body=data)
        await self._send(self.response.prepare(self._request))
        await self.end()  # now, and not once all layers have tidied up

    async def begin(self, head: Head) -> None:
        self.gets_events = head.has_events
        self.response = web.StreamResponse(status=head.status, headers=head.headers)
        await self._send(self.response.prepare(self._request))

    async def event(self, data: bytes) -> None:
        if (socket := self._open) and not (socket.is_closing() or socket.get_write_buffer_size()):
            socket.write(b"%x\r\n%s\r\n" % (len(data), data) if data else b"")
            return
        assert self.response is not None
        if self._unread() > MAX_UNREAD_BYTES:
            self.cut_off()
        await self._send(self.response.write(data))
        if data and self.response.headers.get("Transfer-Encoding") == "chunked":
            self._open = self._request.transport

    async def end(self) -> None:
        assert self.response is not None
        self.status = self.status or self.response.status
        await self._send(self.response.write_eof())

    async def wait_until_read(self) -> None:
        """Gives up on a client that has stopped reading."""
        left, since = self._unread(), time.monotonic()
        while unread := self._unread():
            if unread < left:
                left, since = unread, time.monotonic()
            elif time.monotonic() - since > MAX_UNREAD_SECONDS:
                self.cut_off()
                return
            await asyncio.sleep(min(0.002 + (time.monotonic() - since) / 10, 1))

    def cut_off(self) -> None:
        """So that half a reply does not look like a whole one."""
        if self._request.transport is not None:
            self._request.transport.abort()

    def _unread(self) -> int:
        transport = self._request.transport
        return transport.get_write_buffer_size() if transport else 0

    async def _send(self, writing: Awaitable[object]) -> None:
        """The client's broken connection must not be taken for the child's."""
        try:
            await writing
        except ConnectionError:
            if not self._goes_on:
                raise asyncio.CancelledError from None
