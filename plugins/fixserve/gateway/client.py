"""The client's end of an exchange."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.gateway.exchange import Head, Sink

# More than any reply, so that a slow reader holds up neither the child nor other requests.
_UNREAD_BYTES = 64 * 2**20


def error_response(request: web.BaseRequest, error: ApiError) -> web.Response:
    response = web.json_response(error.body(), status=error.status)
    if "Origin" in request.headers:  # or a page could not read why it was refused
        response.headers["Access-Control-Allow-Origin"] = "*"
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    return response


@contextmanager
def _leaving() -> Iterator[None]:
    """The client's broken connection must not be taken for the child's."""
    try:
        yield
    except ConnectionError:
        raise asyncio.CancelledError from None


class Client(Sink):
    """`response` is None until something has been sent."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        self.response: web.StreamResponse | None = None
        # Once aiohttp has sent a first chunk, later ones skip its layers. Each token pays for them.
        self._open: asyncio.Transport | None = None

    async def whole(self, head: Head, data: bytes) -> None:
        self.response = web.Response(status=head.status, headers=head.headers, body=data)
        with _leaving():  # now, and not once all layers have tidied up
            await self.response.prepare(self._request)
            await self.response.write_eof()

    async def begin(self, head: Head) -> None:
        if self._request.transport is not None:
            self._request.transport.set_write_buffer_limits(_UNREAD_BYTES)
        self.response = web.StreamResponse(status=head.status, headers=head.headers)
        with _leaving():
            await self.response.prepare(self._request)

    async def event(self, data: bytes) -> None:
        if (socket := self._open) and not (socket.is_closing() or socket.get_write_buffer_size()):
            socket.write(b"%x\r\n%s\r\n" % (len(data), data) if data else b"")
            return
        assert self.response is not None
        try:
            await self.response.write(data)
            if data and self.response.headers.get("Transfer-Encoding") == "chunked":
                self._open = self._request.transport
        except ConnectionError:  # as `_leaving`, which costs too much for each token
            raise asyncio.CancelledError from None
