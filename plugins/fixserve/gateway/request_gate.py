"""Checks a request's API key and the limits, before the gateway does any work for it."""

import asyncio
import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import web
from cachetools import LRUCache

from fixserve.errors import ApiError
from fixserve.gateway.api_key import has_one_of, wrong_key
from fixserve.gateway.child_client import Answer, ChildClient, target_of
from fixserve.gateway.client import CORS
from fixserve.gateway.request import CREDENTIALS
from fixserve.gateway.steps import AttemptInterruptedError
from fixserve.journal.snapshot import STATUS_PATH
from fixserve.protocol.chunk import Headers

MAX_BODY_BYTES = 100 * 2**20
MAX_REQUESTS = 4096
MAX_HELD_BYTES = 2**30
# A body may pause for this long, and gets this long more for each MiB that has come.
BODY_SECONDS = 60.0
# Under these keys, an aiohttp request holds the hash of its body, and the bytes that have come.
DIGEST = "digest"
_HELD = "held"

# A server judges a request by these before it looks at the route.
_JUDGED = (*CREDENTIALS, "origin", "host", "sec-fetch-site", "sec-fetch-mode")
_OF_CORS = ("access-control-", "vary")
_MAX_KNOWN_CALLERS = 1024
# A body that is smaller is taken even when large ones have used up the memory for bodies.
_SMALL_BYTES = 2**18
_PROMPT_SECONDS = 0.5
_MAX_REFUSALS = 64
_Caller = tuple[str | None, ...]


@dataclass
class _Refusals:
    """The answers that one run of the server has given to callers with a wrong key or origin."""

    by_caller: LRUCache[_Caller, Answer] = field(default_factory=lambda: LRUCache(_MAX_REFUSALS))


class RequestGate:
    """Admits requests and reads their bodies. `requests` counts those that have a place."""

    def __init__(self, child: ChildClient) -> None:
        self._child = child
        self._accepted: dict[_Caller, Headers] = {}
        self.requests = 0
        self._bytes = 0

    async def refusal_on_its_route(self, request: web.BaseRequest) -> web.Response | None:
        """Return `refusal` for a route that only computes. That may be open to all, or missing."""
        if await self.refusal(request) is None:
            return None
        answer = await self._ask("POST", target_of(request), request)
        return answer.as_response() if answer.status in (401, 403, 404, 405) else None

    async def refusal(self, request: web.BaseRequest) -> web.Response | None:
        """Return the server's own answer to a wrong key or origin, or None if it takes them.

        The server is asked once for each, so its ways of setting them need not be known here.
        """
        if (caller := _caller(request)) in self._accepted:
            request[CORS] = self._accepted[caller]
            return None
        process = await self._child.supervisor.ready(for_reads=True)
        refused = process.state.get(_Refusals).by_caller
        target = self._child.backend.prefix + STATUS_PATH
        answer = refused.get(caller) or await self._ask("GET", target, request)
        if answer.status in (401, 403):
            refused[caller] = answer  # or an open status page would fill the server's log
            return answer.as_response()
        if len(self._accepted) >= _MAX_KNOWN_CALLERS:
            self._accepted.clear()
        cors = [pair for pair in answer.headers if pair[0].lower().startswith(_OF_CORS)]
        request[CORS] = cors
        if answer.status < 500:  # a failing server may not have looked at the key
            self._accepted[caller] = cors
        return None

    async def _ask(self, method: str, target: str, request: web.BaseRequest) -> Answer:
        headers = [pair for pair in request.headers.items() if pair[0].lower() in _JUDGED]
        while True:
            with suppress(AttemptInterruptedError):
                return await self._child.answer_to(method, target, headers)

    async def refusal_at_once(self, request: web.BaseRequest) -> web.Response | None:
        """Return `refusal` without waiting. If need be, the keys in the settings decide."""
        if self._child.supervisor.is_ready:
            with suppress(asyncio.TimeoutError):
                return await asyncio.wait_for(self.refusal(request), _PROMPT_SECONDS)
        self._check_key_in_settings(request)
        return None

    def expects_to_admit(self, request: web.BaseRequest) -> bool:
        """Return whether a reply may begin before the server has judged the key and the origin."""
        if (cors := self._accepted.get(_caller(request))) is not None:
            request[CORS] = cors
            return True
        if "Origin" in request.headers:  # only the server knows which CORS headers it gets
            return False
        try:
            self._check_key_in_settings(request)
        except ApiError:
            return False
        return True

    def cors_of(self, request: web.BaseRequest) -> Headers | None:
        """Return the CORS headers that the server gives this caller, if it has been asked."""
        process = self._child.supervisor.process
        if process and _caller(request) in process.state.get(_Refusals).by_caller:
            return []
        return self._accepted.get(_caller(request))

    def has_the_servers_key(self, request: web.BaseRequest) -> bool | None:
        """Judge a request's key without asking the server. Return None if that cannot be done."""
        given = _caller(request)[: len(CREDENTIALS)]
        if any(known[: len(given)] == given for known in self._accepted):
            return True
        keys = self._child.backend.keys()
        return None if keys is None else not keys or has_one_of(request, keys)

    def _check_key_in_settings(self, request: web.BaseRequest) -> None:
        has_key = self.has_the_servers_key(request)
        if has_key is None:
            message = "The server cannot check your key now. Try again shortly."
            raise ApiError(message, status=503, code="server_unavailable")
        if not has_key:
            raise wrong_key()

    @contextmanager
    def place(self, request: web.BaseRequest) -> Iterator[None]:
        """Hold a place among the requests that run or wait. Only a whole request takes one."""
        if self.requests >= MAX_REQUESTS:
            raise _too_many(f"{MAX_REQUESTS} requests")
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    @contextmanager
    def memory(self, request: web.BaseRequest) -> Iterator[None]:
        """Count the body that `read_pieces` gives against the limit, while it is held."""
        try:
            yield
        finally:
            self._bytes -= request.pop(_HELD, 0)

    async def read_pieces(self, request: web.BaseRequest) -> list[bytes]:
        """Read a request's body within the limits on its size and its time."""
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise _too_large()
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        pieces = []
        digest = hashlib.sha256()
        request[_HELD] = 0
        deadline = time.monotonic() + BODY_SECONDS
        try:
            while piece := await _next_piece(request, deadline):
                pieces.append(piece)
                digest.update(piece)
                request[_HELD] += len(piece)
                self._bytes += len(piece)
                deadline += BODY_SECONDS * len(piece) / 2**20
                if request[_HELD] > MAX_BODY_BYTES:
                    raise _too_large()
                if self._bytes > MAX_HELD_BYTES and request[_HELD] > _SMALL_BYTES:
                    raise _too_many(f"{MAX_HELD_BYTES // 2**20} MiB of requests")
        except web.RequestPayloadError:
            message = "The body does not match its Content-Encoding or its length."
            raise ApiError(message, status=400, code="invalid_body") from None
        except asyncio.TimeoutError:
            message = "The body came too slowly. Check its Content-Length, and send it again."
            raise ApiError(message, status=408, code="body_too_slow") from None
        request[DIGEST] = digest.digest()
        return pieces


async def _next_piece(request: web.BaseRequest, deadline: float) -> bytes:
    if request.content.is_eof():  # as for most requests, which then need no timer
        return request.content.read_nowait()
    seconds = min(deadline - time.monotonic(), BODY_SECONDS)
    return await asyncio.wait_for(request.content.readany(), seconds)


def _caller(request: web.BaseRequest) -> _Caller:
    return tuple(request.headers.get(name) for name in _JUDGED)


def _too_large() -> ApiError:
    message = f"The body is over {MAX_BODY_BYTES // 2**20} MiB. Send fewer or smaller images."
    return ApiError(message, status=413, code="body_too_large")


def _too_many(what: str) -> ApiError:
    message = f"The server already holds {what}. Try again shortly."
    return ApiError(message, status=429, code="queue_full")
