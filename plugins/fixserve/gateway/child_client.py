"""The gateway's HTTP connection to its child."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from fixserve.errors import ApiError
from fixserve.gateway.call import CREDENTIALS, Call, Head, Headers, InterruptedCallError, Sink
from fixserve.gateway.child import QUESTION, Child, Ended, accepts_connections
from fixserve.gateway.launcher import LOOPBACK, Launcher
from fixserve.gateway.process_supervisor import ProcessSupervisor, shutting_down
from fixserve.host.settings import Settings
from fixserve.journal.reporting import HEADER
from fixserve.private_socket import FILE_NAME
from fixserve.protocol import sse
from fixserve.protocol.chunk import Chunk
from fixserve.protocol.privacy import PRIVATE_HEADER
from fixserve.records import logger

_HOP_BY_HOP = {"connection", "http2-settings", "keep-alive", "proxy-connection", "te", "trailer"}
_HOP_BY_HOP |= {"transfer-encoding", "upgrade"}
_ADDED_BY_AIOHTTP = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
# The sockets of a process close before it has given back its memory and can be waited for.
_DYING_SECONDS = 5.0
# A Unix socket whose queue is full refuses a connection, where a port would let it wait.
_FULL_QUEUE_SECONDS = 60.0
_FULL_QUEUE_PAUSE_SECONDS = 0.05
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
_USUAL_HEADER, _LONGEST_HEADER = 2**13, 2**17
_NOT_PRIVATE = "fixserve: this server cannot use a private socket, so other users of this machine"
_NOT_PRIVATE += " can reach it on port %d"
_COMMENT = ord(":")
_LAST_EVENTS = 3
BROKEN = (aiohttp.ClientError, OSError, asyncio.TimeoutError)

Payload = bytes | Sequence[bytes]


def end_to_end(headers: Mapping[str, str], *without: str) -> Headers:
    dropped = _HOP_BY_HOP.union(without)
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


def target_of(request: web.BaseRequest) -> str:
    """Its path and query as they were sent, without the host that may stand before them."""
    is_absolute = request.raw_path.startswith(("http://", "https://"))
    return request.rel_url.raw_path_qs if is_absolute else request.raw_path


class ChildDiedError(InterruptedCallError):
    def __init__(self, child: Ended) -> None:
        super().__init__(child.cause_of_death())
        self.child = child
        self.counts = not child.killed_from_outside


def _session(connector: aiohttp.BaseConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=_ADDED_BY_AIOHTTP,
        auto_decompress=False,
        max_field_size=_LONGEST_HEADER,
    )


async def _in_pieces(pieces: Sequence[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece


class ChildClient:
    """An HTTP client of whichever child is running. `folder` is the private one, for its socket.

    `heard` counts the pieces of streams that have come, as a sign of progress.
    """

    def __init__(
        self, backend: Launcher, settings: Settings, *, tls: bool, folder: Path | None = None
    ) -> None:
        self.backend = backend
        self.settings = backend.settings = settings
        # `keeper` is the name under which plugins know it.
        self.supervisor = self.keeper = ProcessSupervisor(backend, self._answers, folder)
        self.heard = 0
        self._scheme = "https" if tls else "http"
        socket = folder and folder / FILE_NAME
        # An idle connection would hold one of the child's few threads. Its certificate is for the
        # public name, not for this private port.
        tcp = aiohttp.TCPConnector(limit=0, force_close=True, ssl=False, happy_eyeballs_delay=None)
        self.session = _session(tcp)
        self._local = _session(aiohttp.UnixConnector(str(socket), limit=0, force_close=True))

    async def close(self) -> None:
        await self.session.close()
        await self._local.close()

    def session_for(self, child: Child) -> aiohttp.ClientSession:
        return self._local if child.is_private else self.session

    def url(self, child: Child, target: str) -> URL:
        scheme = "http" if child.is_private else self._scheme
        return URL(f"{scheme}://{LOOPBACK}:{child.port}{target}", encoded=True)

    @asynccontextmanager
    async def open(
        self, method: str, target: str, headers: Headers, data: Payload = b"", number: int = 0
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Waits for a ready child. Leaving closes the connection, which cancels its work.

        `number` is that of the request which is to blame if the child dies of this.
        """
        only_reads = method in ("GET", "HEAD", "OPTIONS")
        child = await self.supervisor.ready(for_reads=only_reads and not number)
        if number:
            child.working_on.add(number)
        if number > 0 or not (number or only_reads):
            child.note_work(number)
        try:
            async with await self._request(child, method, target, headers, data) as response:
                child.served |= number > 0
                yield response
        except BROKEN as error:
            if isinstance(error, aiohttp.ClientResponseError):
                _refuse_a_long_header(headers)
            if isinstance(error, aiohttp.ClientConnectorError):
                child.working_on.discard(number)
                if self.supervisor.stopping.is_set():
                    raise shutting_down() from None
            await asyncio.wait([child.ended], timeout=_DYING_SECONDS)
            if child.ended.done():
                raise ChildDiedError(child) from None
            message = "The server dropped the connection. Its log may say why."
            raise ApiError(message, status=502, code="bad_gateway") from None
        finally:
            child.working_on.discard(number)

    async def _request(
        self, child: Child, method: str, target: str, headers: Headers, data: Payload
    ) -> aiohttp.ClientResponse:
        pieces = [data] if isinstance(data, bytes) else data
        if len(pieces) > 1:  # joining a large body would hold up the loop
            headers = [*headers, ("Content-Length", str(sum(map(len, pieces))))]
        deadline = time.monotonic() + _FULL_QUEUE_SECONDS
        while True:
            try:
                return await self.session_for(child).request(
                    method,
                    self.url(child, target),
                    headers=headers,
                    data=_in_pieces(pieces) if len(pieces) > 1 else b"".join(pieces) or None,
                    allow_redirects=False,
                )
            except aiohttp.ClientConnectorError:
                await asyncio.wait([child.ended], timeout=_FULL_QUEUE_PAUSE_SECONDS)
                is_gone = child.ended.done() or self.supervisor.stopping.is_set()
                if is_gone or time.monotonic() > deadline:
                    raise

    async def send(self, call: Call, sink: Sink) -> None:
        """One attempt at a request."""
        _check_child(call)
        call.state.child = await self.supervisor.ready()
        call.state.sent[:], number = [call], call.state.number
        headers = [*call.headers, (HEADER, str(number))]
        if call.state.is_private:
            headers.append((PRIVATE_HEADER, "1"))
        opened = self.open("POST", call.target, headers, call.payload(), number)
        self.backend.note_sent(call)
        async with opened as response:
            head = Head(response.status, end_to_end(response.headers, "content-length"))
            if response.status == 200 and response.content_type == sse.CONTENT_TYPE:
                await sink.begin(head)
                await self._stream(call, response, sink)
                return
            is_open_ended = response.status == 200 and response.content_length is None
            if is_open_ended and response.content_type.startswith(("audio/", "application/octet")):
                await sink.begin(head)
                async for chunk in response.content.iter_any():
                    self.heard += 1
                    await sink.event(chunk)
                return
            data = await response.read()
        await self.backend.note_reply(call, [whole := call.chunk(data)])
        await sink.whole(head, whole)

    async def _stream(self, call: Call, response: aiohttp.ClientResponse, sink: Sink) -> None:
        splitter, last, dialect = sse.Splitter(), call.chunk(b""), call.dialect
        first, ending = list[Chunk](), deque[Chunk](maxlen=_LAST_EVENTS)
        try:
            while chunk := await response.content.readany():
                self.heard += chunk[0] != _COMMENT  # a hung server may go on sending pings
                for event in splitter.feed(chunk):
                    ending.append(last := Chunk.of(event, dialect))
                    if not first and self.backend.note_first_event(call, last):
                        first.append(last)
                    await sink.event(last)
        finally:  # a client may leave as soon as it has read the last event
            await self.backend.note_reply(call, [*first, *ending])
        # Without chunks, the end of a reply looks the same as the end of the process.
        framed = {"Transfer-Encoding", "Content-Length"} & set(map(str.title, response.headers))
        if not (framed or last.is_done or last.error):
            raise aiohttp.ClientPayloadError
        if splitter.rest:
            await sink.event(splitter.rest)

    async def ask(self, call: Call, route: str, body: object = None) -> Any:
        """A question on behalf of `call`, with its API key. None if the server declines."""
        return _value(*await self.probe_for(call, route, body))

    async def probe_for(self, call: Call, route: str, body: object = None) -> tuple[int, bytes]:
        """As `ask`, with the answer's status and bytes."""
        _check_child(call)
        return await self._question(route, call.headers, body, call.state.number)

    async def look(self, route: str, headers: Headers, body: object = None) -> Any:
        """As `ask`, but no request is to blame for it. None also if the child dies."""
        return _value(*await self.probe(route, headers, body))

    async def probe(self, route: str, headers: Headers, body: object = None) -> tuple[int, bytes]:
        """As `look`, with the answer's status and bytes. The status is 0 if there is none."""
        try:
            return await self._question(route, headers, body, QUESTION)
        except (ApiError, InterruptedCallError):
            return 0, b""

    async def _question(
        self, route: str, headers: Headers, body: object, number: int
    ) -> tuple[int, bytes]:
        method, data = ("GET", b"") if body is None else ("POST", json.dumps(body).encode())
        # The client's other headers speak of its own request.
        own = [pair for pair in headers if pair[0].lower() in CREDENTIALS]
        own += [("Content-Type", "application/json")] * bool(data)
        async with self.open(method, self.backend.prefix + route, own, data, number) as response:
            return response.status, await response.read()

    async def _answers(self, child: Child) -> bool:
        child.read_folder()
        is_found = child.is_private or child.listens
        if not (is_found or await accepts_connections(LOOPBACK, child.port)):
            return False
        url = self.url(child, self.backend.prefix + self.backend.health_routes[0])
        session, headers = self.session_for(child), [*self.backend.own_headers(), (HEADER, "0")]
        try:
            async with session.get(url, headers=headers, timeout=_PROBE_TIMEOUT) as response:
                if not (child.is_private or child.listens or self.supervisor.restarts):
                    logger.warning(_NOT_PRIVATE, child.port)
                child.listens = True
                child.read_folder()
                return self.backend.is_ready(response.status, await response.read())
        except BROKEN:
            return False


def _check_child(call: Call) -> None:
    if (child := call.state.only_child) and child.ended.done():
        raise ChildDiedError(child)


def _refuse_a_long_header(headers: Headers) -> None:
    """A server may refuse each part of one, and the replies then read as one that is garbled."""
    for name, value in headers:
        if len(value) > _USUAL_HEADER:
            raise ApiError(f"The header {name[:40]} is too long for the server.", status=400)


def _value(status: int, answer: bytes) -> Any:
    try:
        return json.loads(answer) if status == 200 else None
    except ValueError:
        return None
