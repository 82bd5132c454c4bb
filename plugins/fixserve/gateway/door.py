"""What a request must pass before the gateway does any work for it: the API key and the limits."""

from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.gateway.backend import STATUS_PATH
from fixserve.gateway.child import QUESTION
from fixserve.gateway.exchange import InterruptedCallError
from fixserve.gateway.link import Link, end_to_end

MAX_BODY_BYTES = 100 * 2**20
MAX_REQUESTS = 256
MAX_HELD_BYTES = 2**30

_CREDENTIALS = ("Authorization", "X-Api-Key")
_MAX_KNOWN_KEYS = 1024


class Door:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._accepted: set[tuple[str | None, ...]] = set()
        self._requests = 0
        self._bytes = 0

    async def refusal(self, request: web.BaseRequest) -> web.Response | None:
        """The server's own answer to a wrong key.

        The server is asked once for each key, so its ways of setting one need not be known here.
        """
        key = tuple(request.headers.get(name) for name in _CREDENTIALS)
        if key in self._accepted:
            return None
        headers = end_to_end(request.headers, "content-length", "content-encoding", "expect")
        while True:
            try:
                target = self._link.backend.prefix + STATUS_PATH
                async with self._link.open("GET", target, headers, number=QUESTION) as answer:
                    data = await answer.read()
                break
            except InterruptedCallError:
                continue
        if answer.status in (401, 403):
            own = end_to_end(answer.headers, "content-length")
            return web.Response(status=answer.status, headers=own, body=data)
        if len(self._accepted) >= _MAX_KNOWN_KEYS:
            self._accepted.clear()
        self._accepted.add(key)
        return None

    @contextmanager
    def place(self, request: web.BaseRequest) -> Iterator[None]:
        """A place among the requests that run or wait."""
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise _too_large()
        if self._requests >= MAX_REQUESTS:
            raise _too_many(f"{MAX_REQUESTS} requests")
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._bytes -= request.get("held", 0)

    async def read(self, request: web.BaseRequest) -> bytes:
        """The body of a request that has a place."""
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        chunks, request["held"] = [], 0
        try:
            async for chunk in request.content.iter_any():
                chunks.append(chunk)
                request["held"] += len(chunk)
                self._bytes += len(chunk)
                if request["held"] > MAX_BODY_BYTES:
                    raise _too_large()
                if self._bytes > MAX_HELD_BYTES:
                    raise _too_many(f"{MAX_HELD_BYTES // 2**20} MiB of requests")
        except web.RequestPayloadError:
            message = "The body does not match its Content-Encoding or its length."
            raise ApiError(message, status=400, code="invalid_body") from None
        return b"".join(chunks)


def _too_large() -> ApiError:
    message = f"The body is over {MAX_BODY_BYTES // 2**20} MiB. Send fewer or smaller images."
    return ApiError(message, status=413, code="body_too_large")


def _too_many(what: str) -> ApiError:
    message = f"The server already holds {what}. Try again shortly."
    return ApiError(message, status=429, code="queue_full")
