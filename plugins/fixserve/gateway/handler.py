"""Decides what becomes of each request that reaches the gateway."""

import asyncio
import ipaddress
import itertools
import pkgutil
from collections.abc import Sequence
from functools import partial

from aiohttp import web

from fixserve import events
from fixserve.errors import ApiError
from fixserve.fix import Server
from fixserve.gateway.backend import STATUS_PATH, Layer
from fixserve.gateway.bodies import BodyParser, Parsed
from fixserve.gateway.client import Client, error_response
from fixserve.gateway.door import DIGEST, Door
from fixserve.gateway.exchange import Call, Errand, Relay, Sink
from fixserve.gateway.link import Link, end_to_end, target_of
from fixserve.gateway.passthrough import pass_through, pass_websocket
from fixserve.gateway.reports import METRICS_PATH, Reports
from fixserve.request_hooks import Request, run_hooks
from fixserve.selection import Decision

_HEALTH_PATHS = ("/health", "/v1/health")
_OF_THE_BODY_AS_SENT = ("content-length", "content-encoding", "expect")


def _chain(layers: Sequence[Layer], innermost: Relay) -> Relay:
    for layer in reversed(layers):
        innermost = partial(layer.relay, onward=innermost)
    return innermost


class Handler:
    """`decisions` are those for the fixes that run in the gateway."""

    def __init__(self, server: Server, decisions: Sequence[Decision], link: Link) -> None:
        self._link = link
        self._is_native = bool(server.program)
        self._door = Door(link)
        self._parser = BodyParser()
        self._reports = Reports(server, decisions, link)
        self._numbers = itertools.count(1)
        self._without_client: set[asyncio.Future[None]] = set()
        fixes = [decision.fix for decision in decisions if decision.active]
        self._hooks = [(fix.id, hook) for fix in fixes for hook in fix.request_hooks]
        layers = [pkgutil.resolve_name(name)(link, fix.id) for fix in fixes for name in fix.layers]
        for layer in layers:
            link.backend.add_defaults(layer.variables)
        self._attempt = _chain([layer for layer in layers if layer.per_attempt], link.send)
        self._relay = _chain([layer for layer in layers if not layer.per_attempt], self._deliver)

    @property
    def is_idle(self) -> bool:
        return not self._door.requests

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._handle(request)
        except ApiError as error:
            return error_response(request, error)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        link = self._link
        if not target_of(request).startswith("/"):
            raise ApiError("The request's target must be a path.", status=400)
        route = request.path.removeprefix(link.backend.prefix)
        headers = end_to_end(request.headers, *_OF_THE_BODY_AS_SENT)
        is_own = request.method == "GET" and route in (STATUS_PATH, METRICS_PATH)
        if route in _HEALTH_PATHS and not link.keeper.is_ready:
            raise ApiError("The server is starting.", status=503, code="server_unavailable")
        if request.method != "OPTIONS" and _came_over_loopback(request):
            await link.backend.check_host(link, request.headers.get("Host", ""), wait=not is_own)
        if is_own:
            refusal = await self._door.refusal_at_once(request)
            return refusal if refusal is not None else await self._reports.answer(route, headers)
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await pass_websocket(link, request)
        if request.method != "POST" and not request.body_exists:
            return await pass_through(link, request, headers, b"")
        computes = request.method == "POST" and link.backend.computes(route)
        if (refusal := await self._refusal(request, computes)) is not None:
            return refusal
        with self._door.memory(request):
            chunks = await self._door.read_chunks(request)
            with self._door.place(request):
                if computes:
                    return await self._compute(request, route, chunks)
                return await pass_through(link, request, headers, chunks)

    async def _refusal(self, request: web.BaseRequest, computes: bool) -> web.Response | None:
        if computes:
            return await self._door.refusal_on_its_route(request)
        # A Python server checks the key on each route that needs one, once it has read the body.
        return await self._door.refusal(request) if self._is_native else None

    async def _compute(
        self, request: web.BaseRequest, route: str, chunks: list[bytes]
    ) -> web.StreamResponse:
        headers = end_to_end(request.headers, *_OF_THE_BODY_AS_SENT, "accept-encoding")
        is_json = not chunks or chunks[0].lstrip().startswith(b"{")
        is_upload = request.content_type == "multipart/form-data" and not is_json
        parsed = Parsed(b"", {}, chunks) if is_upload else await self._parser.parse(chunks)
        errand = Errand(next(self._numbers), route.encode(errors="replace") + request[DIGEST])
        call = Call(errand, target_of(request), route, headers, **vars(parsed))
        goes_on = self._link.backend.outlives_client(call)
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
        try:
            if self._hooks and call.data:
                facts = await self._link.backend.facts(self._link, call)
                checked = run_hooks(self._hooks, Request(call.route, call.body), facts).body
                call = call if checked == call.body else call.with_body(checked)
            await self._relay(call, client)
        except Exception as error:
            failure = error if isinstance(error, ApiError) else _unexpected(error)
            if client.response is None or not client.response.prepared:
                raise failure from None
            if not client.gets_events:
                client.cut_off()
                return
            await client.event(self._link.backend.error_event(call, failure))
        await client.end()

    async def _deliver(self, call: Call, sink: Sink) -> None:
        await self._link.backend.delivery(self._link, call, sink).run(self._attempt)


def _came_over_loopback(request: web.BaseRequest) -> bool:
    own = request.transport and request.transport.get_extra_info("sockname")
    if not isinstance(own, tuple):  # a Unix socket
        return False
    return own[0] == "127.0.0.1" or ipaddress.ip_address(own[0].removeprefix("::ffff:")).is_loopback


def _unexpected(error: Exception) -> ApiError:
    events.log_failure("relaying a request", error)
    message = f"The gateway failed with {type(error).__name__}. Its log says where; report that."
    return ApiError(message, code="gateway_failed")
