"""The gateway's HTTP connection to its child."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from yarl import URL

from fixserve.errors import ApiError
from fixserve.gateway import sse
from fixserve.gateway.backend import LOOPBACK, Backend
from fixserve.gateway.child import QUESTION, Child
from fixserve.gateway.exchange import Call, Head, Headers, InterruptedCallError, Sink
from fixserve.gateway.keeper import Keeper
from fixserve.settings import Settings

_HOP_BY_HOP = frozenset(
    [
        "connection",
        "keep-alive",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ]
)
_ADDED_BY_AIOHTTP = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
# The sockets of a process close before it has given back its memory and can be waited for.
_DYING_SECONDS = 5.0
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
BROKEN = (aiohttp.ClientError, OSError, asyncio.TimeoutError)


def end_to_end(headers: Mapping[str, str], *without: str) -> Headers:
    dropped = _HOP_BY_HOP.union(without)
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


class ChildDiedError(InterruptedCallError):
    def __init__(self, child: Child) -> None:
        super().__init__(child.cause_of_death())
        self.child = child
        self.counts = not child.killed_from_outside


class Link:
    """`heard` counts the pieces of replies that have come, as a sign of progress."""

    def __init__(self, backend: Backend, settings: Settings, *, tls: bool) -> None:
        self.backend = backend
        self.settings = settings
        self.keeper = Keeper(backend, self._answers)
        self.heard = 0
        self._scheme = "https" if tls else "http"
        self.session = aiohttp.ClientSession(
            # An idle connection would hold one of the child's few threads. Its certificate is
            # for the public name, not for this private port.
            connector=aiohttp.TCPConnector(
                limit=0, force_close=True, ssl=False, happy_eyeballs_delay=None
            ),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=_ADDED_BY_AIOHTTP,
            auto_decompress=False,
        )

    def url(self, child: Child, target: str) -> URL:
        return URL(f"{self._scheme}://{LOOPBACK}:{child.port}{target}", encoded=True)

    @asynccontextmanager
    async def open(
        self, method: str, target: str, headers: Headers, data: bytes = b"", number: int = 0
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Waits for a ready child. Leaving closes the connection, which cancels its work.

        `number` is that of the request which is to blame if the child dies of this.
        """
        child = await self.keeper.ready()
        if number:
            child.working_on.add(number)
        try:
            async with self.session.request(
                method,
                self.url(child, target),
                headers=headers,
                data=data or None,
                allow_redirects=False,
            ) as response:
                child.served |= number > 0
                yield response
        except BROKEN as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                child.working_on.discard(number)
            await asyncio.wait([child.ended], timeout=_DYING_SECONDS)
            if child.ended.done():
                raise ChildDiedError(child) from None
            message = "The server dropped the connection. Its log may say why."
            raise ApiError(message, status=502, code="bad_gateway") from None
        finally:
            child.working_on.discard(number)

    async def send(self, call: Call, sink: Sink) -> None:
        """One attempt at a request."""
        opened = self.open("POST", call.target, call.headers, call.data, call.errand.number)
        async with opened as response:
            head = Head(response.status, end_to_end(response.headers, "content-length"))
            self.heard += 1
            if response.content_type == "text/event-stream" and response.status == 200:
                await sink.begin(head)
                await self._stream(response, sink)
            else:
                await sink.whole(head, await response.read())

    async def _stream(self, response: aiohttp.ClientResponse, sink: Sink) -> None:
        splitter, last = sse.Splitter(), b""
        while chunk := await response.content.readany():
            self.heard += 1
            for last in splitter.feed(chunk):
                await sink.event(last)
        # Without chunks, the end of a reply looks the same as the end of the process.
        framed = {"Transfer-Encoding", "Content-Length"} & set(map(str.title, response.headers))
        if not framed and b"[DONE]" not in last[:16] and "error" not in sse.parse(last):
            raise aiohttp.ClientPayloadError
        if splitter.rest:
            await sink.event(splitter.rest)

    async def ask(self, call: Call, route: str, body: object = None) -> Any:
        """A question on behalf of `call`, with its API key. None if the server declines."""
        answer = await self._question(route, call.headers, body, call.errand.number)
        self.heard += 1
        return answer

    async def look(self, route: str, headers: Headers, body: object = None) -> Any:
        """As `ask`, but no request is to blame for it. None also if the child dies."""
        try:
            return await self._question(route, headers, body, QUESTION)
        except (ApiError, InterruptedCallError):
            return None

    async def _question(self, route: str, headers: Headers, body: object, number: int) -> Any:
        method, data = ("GET", b"") if body is None else ("POST", json.dumps(body).encode())
        async with self.open(
            method, self.backend.prefix + route, headers, data, number
        ) as response:
            answer = await response.read()
        try:
            return json.loads(answer) if response.status == 200 else None
        except ValueError:
            return None

    async def _answers(self, child: Child) -> bool:
        url = self.url(child, f"{self.backend.prefix}/health")
        try:
            async with self.session.get(
                url, headers=self.backend.own_headers(), timeout=_PROBE_TIMEOUT
            ) as response:
                return self.backend.is_ready(response.status, await response.read())
        except BROKEN:
            return False
