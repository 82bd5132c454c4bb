"""Decides what becomes of each request that reaches the gateway."""

import asyncio
import ipaddress
import itertools
from collections.abc import Sequence

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.events import log_failure
from fixserve.fix import Server
from fixserve.gateway.backend import Backend
from fixserve.gateway.bodies import BodyParser, Parsed
from fixserve.gateway.call import Call, RequestState
from fixserve.gateway.chain import Chain
from fixserve.gateway.child_client import ChildClient, end_to_end, target_of
from fixserve.gateway.client import CORS, Client, error_response
from fixserve.gateway.journaling import Journaling
from fixserve.gateway.passthrough import pass_edited, pass_through, pass_websocket
from fixserve.gateway.reports import Overview, Reports
from fixserve.gateway.request_gate import DIGEST, RequestGate
from fixserve.host.selection import Decision
from fixserve.status.snapshot import PAGES, ROUTES, shown_at
from fixserve.status.telling import HEADER

_OF_THE_BODY_AS_SENT = ("content-length", "content-encoding", "expect", HEADER)


class Handler:
    """The gateway's request handler. `decisions` are those for the fixes that run in it."""

    def __init__(
        self, server: Server, decisions: Sequence[Decision], link: ChildClient, backend: Backend
    ) -> None:
        self._backend = backend
        self._link = link
        self._is_native = bool(server.program)
        self._gate = RequestGate(link)
        self._parser = BodyParser()
        self._reports = Reports(server, decisions, link, backend)
        self._journaling = Journaling(link, backend)
        self._numbers = itertools.count(1)
        self._without_client: set[asyncio.Future[None]] = set()
        self._chain = Chain(server, [d.fix for d in decisions if d.active], link, backend)

    @property
    def is_idle(self) -> bool:
        return not self._gate.requests

    async def overview(self) -> Overview:
        """For start-up, once the server is ready."""
        return await self._reports.overview(self._chain.readers)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        route = self._route_of(request)
        try:
            is_added = request.method == "POST" and await self._chain.adds(route)
            request = _with_bearer_key(request) if is_added else request
            return await self._handle(request, is_added)
        except ApiError as error:
            dialect = self._backend.dialect(route.removesuffix("/count_tokens"))
            return error_response(request, error, dialect)

    def _route_of(self, request: web.BaseRequest) -> str:
        return request.path.removeprefix(self._backend.prefix)

    async def _handle(self, request: web.BaseRequest, is_added: bool) -> web.StreamResponse:
        link = self._link
        if not target_of(request).startswith("/"):
            raise ApiError("The request's target must be a path.", status=400)
        route = self._route_of(request)
        headers = end_to_end(request.headers, *_OF_THE_BODY_AS_SENT)
        is_own = request.method == "GET" and route in ROUTES
        if route in self._backend.health_routes and not link.supervisor.is_ready:
            raise ApiError("The server is starting.", status=503, code="server_unavailable")
        if request.method != "OPTIONS" and _came_over_loopback(request):
            await self._backend.check_host(link, request.headers.get("Host", ""), wait=not is_own)
        if is_own and route in PAGES:
            return await self._page(request, route)
        if is_own:
            refusal = await self._gate.refusal_at_once(request)
            return refusal if refusal is not None else await self._reports.answer(route, headers)
        await self._check_passing(request, route)
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await pass_websocket(link, request)
        if request.method == "GET" and (reader := self._chain.readers.get(route)):
            return await pass_edited(link, request, headers, reader.edit_read)
        if request.method != "POST" and not request.body_exists:
            return await pass_through(link, request, headers, b"")
        computes = is_added or (request.method == "POST" and self._backend.computes(route))
        if is_added and (refusal := await self._gate.refusal(request)) is not None:
            raise _bad_key(refusal)
        if (refusal := await self._refusal(request, computes)) is not None:
            return refusal
        with self._gate.memory(request):
            chunks = await self._gate.read_chunks(request)
            with self._gate.place(request):
                if computes:
                    return await self._compute(request, route, chunks)
                return await pass_through(link, request, headers, chunks)

    async def _page(self, request: web.BaseRequest, route: str) -> web.Response:
        """It holds no data. A browser that is refused gets it too, and is asked for the key."""
        try:
            refusal = await self._gate.refusal_at_once(request)
            status = 200 if refusal is None else refusal.status
        except ApiError as error:
            status = error.status
        body, kind = shown_at(route, {})
        return web.Response(status=status, body=body, headers={"Content-Type": kind})

    async def _check_passing(self, request: web.BaseRequest, route: str) -> None:
        try:
            for layer in self._chain.layers:
                layer.check_passing(request.method, route)
        except ApiError:
            if (refusal := await self._gate.refusal(request)) is not None:
                raise _bad_key(refusal) from None
            raise

    async def _refusal(self, request: web.BaseRequest, computes: bool) -> web.Response | None:
        if computes:
            return await self._gate.refusal_on_its_route(request)
        # A Python server checks the key on each route that needs one, once it has read the body.
        return await self._gate.refusal(request) if self._is_native else None

    async def _compute(
        self, request: web.BaseRequest, route: str, chunks: list[bytes]
    ) -> web.StreamResponse:
        headers = end_to_end(request.headers, *_OF_THE_BODY_AS_SENT, "accept-encoding")
        is_json = not chunks or chunks[0].lstrip().startswith(b"{")
        is_upload = request.content_type == "multipart/form-data" and not is_json
        parsed: Parsed = (b"", {}, chunks) if is_upload else await self._parser.parse(chunks)
        fingerprint = route.encode(errors="replace") + request[DIGEST]
        state = RequestState(next(self._numbers), fingerprint, dialect_of=self._backend.dialect)
        state.cors = request.get(CORS, [])
        call = Call(state, target_of(request), route, headers, *parsed)
        await self._backend.prepare(self._link, call)
        goes_on = self._backend.outlives_client(call)
        client = Client(request, goes_on=goes_on)
        if goes_on:
            self._without_client.add(work := asyncio.ensure_future(self._answer(call, client)))
            work.add_done_callback(self._without_client.discard)
            await asyncio.shield(work)
        else:
            await self._answer(call, client)
        await client.wait_until_read()
        assert client.response is not None
        return client.response

    async def _answer(self, call: Call, client: Client) -> None:
        with self._journaling.entry_for(call, client):
            await self._relay(call, client)

    async def _relay(self, call: Call, client: Client) -> None:
        try:
            await self._chain.relay(call, client)
        except Exception as error:
            failure = error if isinstance(error, ApiError) else _unexpected(error)
            if client.response is None or not client.response.prepared:
                raise failure from None
            client.status = failure.status
            if not client.gets_events:
                client.cut_off()
                return
            await client.event(self._backend.error_event(call, failure))
        await client.end()


def _bad_key(refusal: web.Response) -> ApiError:
    return ApiError("Send the server's API key.", status=refusal.status, code="invalid_api_key")


def _with_bearer_key(request: web.BaseRequest) -> web.BaseRequest:
    """Anthropic's clients send their key in a header that such a server does not read."""
    if "Authorization" in request.headers or not (key := request.headers.get("X-Api-Key")):
        return request
    return request.clone(headers=[*request.headers.items(), ("Authorization", f"Bearer {key}")])


def _came_over_loopback(request: web.BaseRequest) -> bool:
    own = request.transport and request.transport.get_extra_info("sockname")
    if not isinstance(own, tuple):  # a Unix socket
        return False
    return own[0] == "127.0.0.1" or ipaddress.ip_address(own[0].removeprefix("::ffff:")).is_loopback


def _unexpected(error: Exception) -> ApiError:
    log_failure("relaying a request", error)
    message = f"The gateway failed with {type(error).__name__}. Its log says where; report that."
    return ApiError(message, code="gateway_failed")
