"""The gateway's HTTP connection to its child."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web
from yarl import URL

from fixserve.errors import ApiError
from fixserve.gateway import json_bodies
from fixserve.gateway.child_process import QUESTION, ChildProcess, Ended, accepts_connections
from fixserve.gateway.launcher import LOOPBACK, Launcher
from fixserve.gateway.process_supervisor import ProcessSupervisor, shutting_down
from fixserve.gateway.request import CREDENTIALS, GatewayRequest
from fixserve.gateway.state import State
from fixserve.gateway.steps import AttemptInterruptedError, trace
from fixserve.host.settings import Settings
from fixserve.journal.reporting import HEADER
from fixserve.private_socket import FILE_NAME
from fixserve.protocol.chunk import Headers
from fixserve.records import logger

_HOP_BY_HOP = {
    *("connection", "http2-settings", "keep-alive", "proxy-connection", "te", "trailer"),
    *("transfer-encoding", "upgrade"),
}
_ADDED_BY_AIOHTTP = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_READING_METHODS = ("GET", "HEAD", "OPTIONS")
# The sockets of a process close before it has given back its memory and can be waited for.
_DYING_SECONDS = 5.0
# A Unix socket whose queue is full refuses a connection, where a port would let it wait.
_FULL_QUEUE_SECONDS = 60.0
_FULL_QUEUE_PAUSE_SECONDS = 0.05
_ACCEPTING_SECONDS = 0.005
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
_USUAL_HEADER = 2**13
_LONGEST_HEADER = 2**17
_NOT_PRIVATE = (
    "fixserve: this server cannot use a private socket, so other users of this machine can reach "
    "it on port %d"
)
BROKEN = (aiohttp.ClientError, OSError, asyncio.TimeoutError)

Payload = bytes | Sequence[bytes]


def end_to_end(headers: Mapping[str, str], *without: str) -> Headers:
    """Return the headers that a proxy passes on, but for those that are named."""
    dropped = _HOP_BY_HOP.union(without)
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


def target_of(request: web.BaseRequest) -> str:
    """Return the path and the query as they were sent, without a host before them."""
    is_absolute = request.raw_path.startswith(("http://", "https://"))
    return request.rel_url.raw_path_qs if is_absolute else request.raw_path


class Answer(NamedTuple):
    """A whole reply of the child's, which can be given to clients more than once."""

    status: int
    headers: Headers
    body: bytes

    def as_response(self) -> web.Response:
        return web.Response(status=self.status, headers=self.headers, body=self.body)


class ChildDiedError(AttemptInterruptedError):
    """The process that had the request has ended."""

    def __init__(self, process: Ended) -> None:
        super().__init__(process.cause_of_death(), counts=not process.killed_from_outside)
        self.process = process


def check_process(request: GatewayRequest) -> None:
    """Interrupt an attempt whose process has ended. Its steps know nothing of the next one."""
    state = request.state
    if state.is_in_attempt and state.model and state.model.process.ended.done():
        raise ChildDiedError(state.model.process)


class _OneAtATime(aiohttp.UnixConnector):
    """Opens connections in turn, and lets none try while the child's queue is known to be full.

    If thousands tried at once, the loop would be too busy to write to those that it has opened.
    """

    def __init__(self, path: str, supervisor: ProcessSupervisor) -> None:
        super().__init__(path, limit=0, force_close=True)
        self._supervisor = supervisor
        self._turn = asyncio.Lock()

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        async with self._turn:
            try:
                return await super().connect(*arguments, **options)
            except aiohttp.ClientConnectorError:
                if self._supervisor.is_ready:
                    await asyncio.sleep(_ACCEPTING_SECONDS)
                raise


class ChildClient:
    """An HTTP client of whichever child is running. `folder` is the private one, for its socket.

    `heard` counts the pieces of streams that have come, as a sign of progress. `state` lasts as
    long as the gateway does.
    """

    def __init__(
        self, backend: Launcher, settings: Settings, *, tls: bool, folder: Path | None = None
    ) -> None:
        backend.settings = settings
        self.backend = backend
        self.settings = settings
        self.supervisor = ProcessSupervisor(backend, self._answers, folder)
        self.state = State()
        self.heard = 0
        self._scheme = "https" if tls else "http"
        socket = folder and folder / FILE_NAME
        # An idle connection would hold one of the child's few threads. Its certificate is for the
        # public name, not for this private port.
        tcp = aiohttp.TCPConnector(limit=0, force_close=True, ssl=False, happy_eyeballs_delay=None)
        self._over_tcp = _session(tcp)
        self._over_socket = _session(_OneAtATime(str(socket), self.supervisor))

    async def close(self) -> None:
        await self._over_tcp.close()
        await self._over_socket.close()

    def session_for(self, process: ChildProcess) -> aiohttp.ClientSession:
        return self._over_socket if process.is_private else self._over_tcp

    def url(self, process: ChildProcess, target: str) -> URL:
        scheme = "http" if process.is_private else self._scheme
        return URL(f"{scheme}://{LOOPBACK}:{process.port}{target}", encoded=True)

    @asynccontextmanager
    async def open(
        self, method: str, target: str, headers: Headers, data: Payload = b"", number: int = 0
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Wait for a ready child, and send it a request. Leaving cancels its work on that.

        `number` is that of the client's request which is to blame if the child dies of this.
        """
        only_reads = method in _READING_METHODS
        process = await self.supervisor.ready(for_reads=only_reads and not number)
        if number:
            process.working_on.add(number)
        if number > 0 or not (number or only_reads):
            process.note_work(number)
        try:
            async with await self._request(process, method, target, headers, data) as response:
                if number > 0:
                    process.served = True
                yield response
        except BROKEN as error:
            if isinstance(error, aiohttp.ClientResponseError):
                _refuse_a_long_header(headers)
            if isinstance(error, aiohttp.ClientConnectorError):
                process.working_on.discard(number)
                if self.supervisor.stopping.is_set():
                    raise shutting_down() from None
            await asyncio.wait([process.ended], timeout=_DYING_SECONDS)
            if process.ended.done():
                raise ChildDiedError(process) from None
            message = "The server dropped the connection. Its log may say why."
            raise ApiError(message, status=502, code="bad_gateway") from None
        finally:
            process.working_on.discard(number)

    async def answer_to(self, method: str, target: str, headers: Headers) -> Answer:
        """Send a request without a body, which is never to blame, and return the whole reply."""
        async with self.open(method, target, headers, number=QUESTION) as response:
            own = end_to_end(response.headers, "content-length", "date")
            return Answer(response.status, own, await response.read())

    async def ask(self, request: GatewayRequest, route: str, body: object = None) -> Any:
        """Ask on behalf of a request, with its API key. Return None if the server declines."""
        return _value(*await self.probe_for(request, route, body))

    async def probe_for(
        self, request: GatewayRequest, route: str, body: object = None
    ) -> tuple[int, bytes]:
        """Ask as `ask` does, and return the answer's status and bytes."""
        check_process(request)
        return await self._question(route, request.headers, body, request.state.number)

    async def look(self, route: str, headers: Headers, body: object = None) -> Any:
        """Ask as `ask` does, but with no request to blame. Return None also if the child dies."""
        return _value(*await self.probe(route, headers, body))

    async def probe(self, route: str, headers: Headers, body: object = None) -> tuple[int, bytes]:
        """Ask as `look` does, and return the answer's status and bytes, or 0 if there is none."""
        try:
            return await self._question(route, headers, body, QUESTION)
        except (ApiError, AttemptInterruptedError):
            return 0, b""

    async def _question(
        self, route: str, headers: Headers, body: object, number: int
    ) -> tuple[int, bytes]:
        # The client's other headers speak of its own request.
        own = [pair for pair in headers if pair[0].lower() in CREDENTIALS]
        method = "GET"
        data = b""
        if body is not None:
            method = "POST"
            data = json_bodies.encode(body)
            own.append(("Content-Type", "application/json"))
        trace.debug("fixserve: asking %s %s, with %d bytes", method, route, len(data))
        async with self.open(method, self.backend.prefix + route, own, data, number) as response:
            return response.status, await response.read()

    async def _request(
        self, process: ChildProcess, method: str, target: str, headers: Headers, data: Payload
    ) -> aiohttp.ClientResponse:
        pieces = [data] if isinstance(data, bytes) else data
        is_large = len(pieces) > 1  # joining its pieces would hold up the loop
        if is_large:
            headers = [*headers, ("Content-Length", str(sum(map(len, pieces))))]
        deadline = time.monotonic() + _FULL_QUEUE_SECONDS
        while True:
            try:
                return await self.session_for(process).request(
                    method,
                    self.url(process, target),
                    headers=headers,
                    data=_one_by_one(pieces) if is_large else b"".join(pieces) or None,
                    allow_redirects=False,
                )
            except (aiohttp.ClientConnectorError, aiohttp.ClientConnectionResetError) as error:
                # A server closes a connection that stays silent for some seconds, as one may on
                # a busy machine. A large body may instead have been refused halfway.
                if is_large and isinstance(error, aiohttp.ClientConnectionResetError):
                    raise
                await asyncio.wait([process.ended], timeout=_FULL_QUEUE_PAUSE_SECONDS)
                is_gone = process.ended.done() or self.supervisor.stopping.is_set()
                if is_gone or time.monotonic() > deadline:
                    raise

    async def _answers(self, process: ChildProcess) -> bool:
        """Return whether a starting child is ready."""
        process.read_folder()
        is_found = process.is_private or process.listens
        if not (is_found or await accepts_connections(LOOPBACK, process.port)):
            return False
        url = self.url(process, self.backend.prefix + self.backend.health_routes[0])
        session = self.session_for(process)
        headers = [*self.backend.own_headers(), (HEADER, "0")]
        try:
            async with session.get(url, headers=headers, timeout=_PROBE_TIMEOUT) as response:
                if self.supervisor.is_first_run and not (process.is_private or process.listens):
                    logger.warning(_NOT_PRIVATE, process.port)
                process.listens = True
                process.read_folder()
                return self.backend.is_ready(response.status, await response.read())
        except BROKEN:
            return False


def _session(connector: aiohttp.BaseConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=_ADDED_BY_AIOHTTP,
        auto_decompress=False,
        max_field_size=_LONGEST_HEADER,
    )


async def _one_by_one(pieces: Sequence[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece


def _refuse_a_long_header(headers: Headers) -> None:
    """Name a long header. A server may refuse each part of it, which reads as a garbled reply."""
    for name, value in headers:
        if len(value) > _USUAL_HEADER:
            raise ApiError(f"The header {name[:40]} is too long for the server.", status=400)


def _value(status: int, answer: bytes) -> Any:
    try:
        return json.loads(answer) if status == 200 else None
    except ValueError:
        return None
