"""Decides what becomes of each request that reaches the gateway."""

import asyncio
import ipaddress
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.fix import Server
from fixserve.gateway.api_state import ApiChanges
from fixserve.gateway.backend import Backend
from fixserve.gateway.bodies import BodyParser, Parsed
from fixserve.gateway.call import Call, Head, Headers, PassingRequest, Relay, RequestState, Sink
from fixserve.gateway.chain import Chain
from fixserve.gateway.child_client import ChildClient, end_to_end, target_of
from fixserve.gateway.client import CORS, Client, error_response
from fixserve.gateway.idle_memory import IdleMemory
from fixserve.gateway.journaling import Journaling
from fixserve.gateway.passthrough import pass_edited, pass_through, pass_websocket
from fixserve.gateway.reports import Overview, Reports
from fixserve.gateway.request_gate import DIGEST, RequestGate
from fixserve.gateway.retrying_response import RetryingResponse
from fixserve.host.selection import Decision
from fixserve.journal.reporting import HEADER
from fixserve.journal.snapshot import PAGES, ROUTES, shown_at
from fixserve.protocol.privacy import is_private
from fixserve.records import log_failure

_OF_THE_BODY_AS_SENT = ("content-length", "content-encoding", "expect", HEADER)
# An admission that takes longer than this is waiting for the server to start.
_ADMISSION_SECONDS = 0.5


@dataclass(frozen=True)
class _Admission:
    """What the server says of a request with a body. `headers` are those that the child gets."""

    headers: Headers
    computes: bool
    refusal: web.Response | None


class Handler:
    """The gateway's request handler. `decisions` are those for the fixes that run in it."""

    def __init__(
        self, server: Server, decisions: Sequence[Decision], link: ChildClient, backend: Backend
    ) -> None:
        self._backend = backend
        self._link = link
        self._is_native = bool(server.program)
        self._gate = RequestGate(link)
        self._changes = ApiChanges(link)
        self._parser = BodyParser()
        self._reports = Reports(server, decisions, link, backend)
        self._journaling = Journaling(link, backend)
        self._numbers = itertools.count(1)
        self._without_client: set[asyncio.Future[None]] = set()
        self._chain = Chain(server, [d.fix for d in decisions if d.active], link, backend)
        self._memory = IdleMemory(lambda: self.is_idle)

    @property
    def is_idle(self) -> bool:
        return not self._gate.requests

    async def overview(self) -> Overview:
        """For start-up, once the server is ready."""
        return await self._reports.overview(self._chain.readers)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        route = request.path.removeprefix(self._backend.prefix)
        try:
            return await self._handle(request, route)
        except ApiError as error:
            dialect = self._backend.dialect(route.removesuffix("/count_tokens"))
            return error_response(request, error, dialect)
        finally:
            if request.body_exists:  # an open status page must not put this off
                self._memory.note_request_ended()

    async def _handle(self, request: web.BaseRequest, route: str) -> web.StreamResponse:
        link = self._link
        if not target_of(request).startswith("/"):
            raise ApiError("The request's target must be a path.", status=400)
        if route in self._backend.health_routes and not link.supervisor.is_ready:
            raise ApiError("The server is starting.", status=503, code="server_unavailable")
        headers = end_to_end(request.headers, *_OF_THE_BODY_AS_SENT)
        if request.method == "GET" and route in ROUTES:
            await self._check_host(request, wait=False)
            if route in PAGES:
                return await self._page(request, route)
            refusal = await self._gate.refusal_at_once(request)
            return refusal if refusal is not None else await self._reports.answer(route, headers)
        is_websocket = request.headers.get("Upgrade", "").lower() == "websocket"
        reader = self._chain.readers.get(route) if request.method == "GET" else None
        if (request.method == "POST" or request.body_exists) and not (is_websocket or reader):
            return await self._handle_body(request, route)
        await self._check_host(request, wait=True)
        await self._check_passing(request, route)
        if is_websocket:
            return await pass_websocket(link, request)
        if reader:
            return await pass_edited(link, request, headers, reader.edit_read)
        return await pass_through(link, request, headers, b"")

    async def _handle_body(self, request: web.BaseRequest, route: str) -> web.StreamResponse:
        admitting = asyncio.ensure_future(self._admit(request, route))
        # Nobody awaits it if the client leaves first.
        admitting.add_done_callback(lambda done: done.cancelled() or done.exception())
        starts_early = await self._starts_early(request, route, admitting)
        if not starts_early and (refusal := (await admitting).refusal) is not None:
            return refusal
        with self._gate.memory(request):
            chunks = await self._gate.read_chunks(request)
            with self._gate.place(request):
                if starts_early or admitting.result().computes:
                    return await self._compute(request, route, chunks, admitting)
                return await self._pass_on(request, route, admitting.result().headers, chunks)

    async def _starts_early(
        self, request: web.BaseRequest, route: str, admitting: "asyncio.Future[_Admission]"
    ) -> bool:
        """Whether to read a request while the server starts, so that a stream is not silent."""
        is_served = self._backend.computes(route) or self._chain.may_add(route)
        generates = bool(self._backend.dialect(route).limit_names)
        if not (request.method == "POST" and is_served and generates):
            return False
        await asyncio.wait([admitting], timeout=_ADMISSION_SECONDS)
        return not admitting.done() and self._gate.expects_to_admit(request)

    async def _admit(self, given: web.BaseRequest, route: str) -> _Admission:
        """Asks the server about the route, the host, the key and the origin. That may take long."""
        is_post = given.method == "POST"
        is_added = is_post and await self._chain.adds(route)
        request = _with_bearer_key(given) if is_added else given
        await self._check_host(request, wait=True)
        await self._check_passing(request, route)
        computes = is_added or (is_post and self._backend.computes(route))
        if is_added and (refusal := await self._gate.refusal(request)) is not None:
            raise _bad_key(refusal)
        refusal = await self._refusal(request, computes)
        if CORS in request:
            given[CORS] = request[CORS]
        dropped = ("accept-encoding",) if computes else ()
        headers = end_to_end(request.headers, *_OF_THE_BODY_AS_SENT, *dropped)
        return _Admission(headers, computes, refusal)

    async def _check_host(self, request: web.BaseRequest, *, wait: bool) -> None:
        if request.method != "OPTIONS" and _came_over_loopback(request):
            await self._backend.check_host(self._link, request.headers.get("Host", ""), wait=wait)

    async def _pass_on(
        self, request: web.BaseRequest, route: str, headers: Headers, chunks: list[bytes]
    ) -> web.StreamResponse:
        """Pipe a request through that computes nothing. Layers hear of what it has set."""
        layers = [one for one in self._chain.layers if one.keeps_changes_to(request.method, route)]
        if not layers:
            return await pass_through(self._link, request, headers, chunks)
        listeners = [layer.note_change for layer in layers]
        return await self._changes.pass_on(request, route, b"".join(chunks), listeners)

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
        for layer in self._chain.layers:
            is_watched = layer.watched_routes and layer.watched_routes.fullmatch(route)
            if is_watched and await self._gate.refusal(request) is None:
                headers = list(request.headers.items())
                passing = PassingRequest(request.method, route, request.query, headers)
                await layer.before_passing(passing)

    async def _refusal(self, request: web.BaseRequest, computes: bool) -> web.Response | None:
        if computes:
            return await self._gate.refusal_on_its_route(request)
        # A Python server checks the key on each route that needs one, once it has read the body.
        return await self._gate.refusal(request) if self._is_native else None

    async def _compute(
        self,
        request: web.BaseRequest,
        route: str,
        chunks: list[bytes],
        admitting: "asyncio.Future[_Admission]",
    ) -> web.StreamResponse:
        headers = end_to_end(request.headers, *_OF_THE_BODY_AS_SENT, "accept-encoding")
        is_json = not chunks or chunks[0].lstrip().startswith(b"{")
        is_upload = request.content_type == "multipart/form-data" and not is_json
        parsed: Parsed = (b"", {}, chunks) if is_upload else await self._parser.parse(chunks)
        fingerprint = route.encode(errors="replace") + request[DIGEST]
        state = RequestState(next(self._numbers), fingerprint, dialect_of=self._backend.dialect)
        state.cors = request.get(CORS, [])
        call = Call(state, target_of(request), route, headers, *parsed)
        state.is_private = is_private(call.body, request.headers)
        relay = self._chain.around_admission(partial(self._once_admitted, admitting))
        goes_on = self._backend.outlives_client(call)
        client = Client(request, goes_on=goes_on)
        if goes_on:
            await self._answer_to_the_end(call, client, relay)
        else:
            await self._answer(call, client, relay)
        await client.wait_until_read()
        assert client.response is not None
        return client.response

    async def _once_admitted(
        self, admitting: "asyncio.Future[_Admission]", call: Call, sink: Sink
    ) -> None:
        admission = await admitting
        if (refusal := admission.refusal) is not None:
            assert isinstance(refusal.body, bytes)
            await sink.whole(Head(refusal.status, list(refusal.headers.items())), refusal.body)
            return
        call = replace(call, headers=admission.headers)
        if not admission.computes:  # the fix that would have added this route is off
            await RetryingResponse(call, sink).run(self._link.send)
            return
        await self._backend.prepare(self._link, call)
        await self._chain.relay(call, sink)

    async def _answer_to_the_end(self, call: Call, client: Client, relay: Relay) -> None:
        """As `_answer`, but the work goes on if the client leaves."""
        work = asyncio.ensure_future(self._answer(call, client, relay))
        self._without_client.add(work)
        work.add_done_callback(self._without_client.discard)
        try:
            await asyncio.shield(work)
        finally:
            if not self._backend.outlives_client(call):  # as `prepare` may have found out since
                work.cancel()

    async def _answer(self, call: Call, client: Client, relay: Relay) -> None:
        with self._journaling.entry_for(call, client):
            await self._relay(call, client, relay)

    async def _relay(self, call: Call, client: Client, relay: Relay) -> None:
        try:
            await relay(call, client)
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
