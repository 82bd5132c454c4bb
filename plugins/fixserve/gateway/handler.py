"""Decides what becomes of each request that reaches the gateway."""

import hashlib
import itertools
import pkgutil
from collections.abc import Sequence
from functools import partial
from typing import Any

from aiohttp import web

import fixserve
from fixserve import events, metrics
from fixserve.body import parse_body
from fixserve.errors import ApiError
from fixserve.fix import Server
from fixserve.gateway.backend import STATUS_PATH, Layer
from fixserve.gateway.client import Client, error_response
from fixserve.gateway.door import Door
from fixserve.gateway.exchange import Call, Errand, Headers, Relay, Sink
from fixserve.gateway.link import Link, end_to_end
from fixserve.gateway.passthrough import pass_through, pass_websocket
from fixserve.request_hooks import Request, run_hooks
from fixserve.selection import Decision

_METRICS_PATH = "/fixserve/metrics"
_HEALTH_PATHS = ("/health", "/v1/health")
_OF_THE_BODY_AS_SENT = ("content-length", "content-encoding", "expect")


def _chain(layers: Sequence[Layer], innermost: Relay) -> Relay:
    for layer in reversed(layers):
        innermost = partial(layer.relay, onward=innermost)
    return innermost


class Handler:
    """`decisions` are those for the fixes that run in the gateway."""

    def __init__(self, server: Server, decisions: Sequence[Decision], link: Link) -> None:
        self._server = server
        self._decisions = decisions
        self._link = link
        self._door = Door(link)
        self._numbers = itertools.count(1)
        fixes = [decision.fix for decision in decisions if decision.active]
        self._hooks = [(fix.id, hook) for fix in fixes for hook in fix.request_hooks]
        layers = [pkgutil.resolve_name(name)(link, fix.id) for fix in fixes for name in fix.layers]
        for layer in layers:
            link.backend.variables = {**layer.variables, **link.backend.variables}
        self._attempt = _chain([layer for layer in layers if layer.per_attempt], link.send)
        self._relay = _chain([layer for layer in layers if not layer.per_attempt], self._deliver)

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._handle(request)
        except ApiError as error:
            return error_response(request, error)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not request.raw_path.startswith("/"):
            raise ApiError("The request's target must be a path.", status=400)
        route = request.path.removeprefix(self._link.backend.prefix)
        headers = end_to_end(request.headers, *_OF_THE_BODY_AS_SENT)
        if route in _HEALTH_PATHS and not self._link.keeper.is_ready:
            raise ApiError("The server is starting.", status=503, code="server_unavailable")
        is_own = request.method == "GET" and route in (STATUS_PATH, _METRICS_PATH)
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await pass_websocket(self._link, request)
        if request.method != "POST" and not (request.body_exists or is_own):
            return await pass_through(self._link, request, headers, b"")
        with self._door.place(request):
            if (refusal := await self._door.refusal(request)) is not None:
                return refusal
            if is_own:
                return await self._report(route, headers)
            data = await self._door.read(request)
            if request.method == "POST" and self._link.backend.computes(route):
                return await self._compute(request, route, data)
            return await pass_through(self._link, request, headers, data)

    async def _compute(
        self, request: web.BaseRequest, route: str, data: bytes
    ) -> web.StreamResponse:
        headers = end_to_end(request.headers, *_OF_THE_BODY_AS_SENT, "accept-encoding")
        is_upload = request.content_type == "multipart/form-data" and data.startswith(b"--")
        body = {} if is_upload else parse_body(data)
        errand = Errand(next(self._numbers), hashlib.sha256(route.encode() + data).digest())
        call, client = Call(errand, request.raw_path, route, headers, data, body), Client(request)
        try:
            if self._hooks and not is_upload:
                facts = await self._link.backend.facts(self._link, call)
                checked = run_hooks(self._hooks, Request(route, body), facts).body
                call = call if checked == body else call.with_body(checked)
            await self._relay(call, client)
        except Exception as error:
            failure = error if isinstance(error, ApiError) else _unexpected(error)
            if client.response is None or not client.response.prepared:
                raise failure from None
            await client.event(self._link.backend.error_event(call, failure))
        assert client.response is not None
        return client.response

    async def _deliver(self, call: Call, sink: Sink) -> None:
        await self._link.backend.delivery(self._link, call, sink).run(self._attempt)

    async def _report(self, route: str, headers: Headers) -> web.Response:
        inner = None if self._server.program else await self._link.look(STATUS_PATH, headers)
        status: dict[str, Any] = inner or {
            "fixserve": fixserve.__version__,
            "servers": [],
            "prompt_tokens": events.prompt_tokens(),
            "checkpoint_bytes": {},
        }
        name, keeper = self._server.name, self._link.keeper
        if not (own := next((s for s in status["servers"] if s["name"] == name), None)):
            own = {"name": name, "version": self._link.backend.version, "fixes": []}
            status["servers"].append(own)
        own["fixes"] += [decision.status() for decision in self._decisions]
        status["child"] = {"pid": keeper.child and keeper.child.pid, "restarts": keeper.restarts}
        if route == STATUS_PATH:
            return web.json_response(status)
        return web.Response(
            body=metrics.render(status).encode(), headers={"Content-Type": metrics.CONTENT_TYPE}
        )


def _unexpected(error: Exception) -> ApiError:
    events.log_failure("relaying a request", error)
    message = f"The gateway failed with {type(error).__name__}. Its log says where; report that."
    return ApiError(message, code="gateway_failed")
