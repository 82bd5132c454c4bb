"""Has the server judge a request's host, key and origin, before any fix works on it."""

import asyncio
import ipaddress
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.gateway.api_key import wrong_key
from fixserve.gateway.backend import Backend
from fixserve.gateway.chain import Chain
from fixserve.gateway.child_client import ChildClient, end_to_end
from fixserve.gateway.client import CORS
from fixserve.gateway.request import GatewayRequest, PassingRequest
from fixserve.gateway.request_gate import RequestGate
from fixserve.gateway.steps import CallNext, Reply, Step
from fixserve.journal.reporting import HEADER
from fixserve.protocol.chunk import Chunk, Head, Headers

# These headers speak of the body as it was sent to the gateway.
OF_THE_BODY_AS_SENT = ("content-length", "content-encoding", "expect", HEADER)


@dataclass(frozen=True)
class Verdict:
    """Says what the server says of a request with a body.

    `headers` are those that the child gets.
    """

    headers: Headers
    computes: bool
    refusal: web.Response | None


class Checks:
    """The checks that a request has to pass, whether or not it computes."""

    def __init__(
        self, child: ChildClient, backend: Backend, chain: Chain, gate: RequestGate, is_native: bool
    ) -> None:
        self._child = child
        self._backend = backend
        self._chain = chain
        self._gate = gate
        self._is_native = is_native

    async def verdict_on(self, given: web.BaseRequest, route: str) -> Verdict:
        """Ask the server about the route, the host, the key and the origin. That may take long."""
        is_post = given.method == "POST"
        is_added = is_post and await self._chain.adds(route)
        request = _with_bearer_key(given) if is_added else given
        await self.check_host(request, wait=True)
        await self.check_passing(request, route)
        computes = is_added or (is_post and self._backend.computes(route))
        refusal = None
        if is_added:
            if (refusal := await self._gate.refusal(request)) is not None:
                raise wrong_key(refusal.status)
        elif computes:
            refusal = await self._gate.refusal_on_its_route(request)
        elif self._is_native:  # a Python server checks the key once it has read the body
            refusal = await self._gate.refusal(request)
        if CORS in request:
            given[CORS] = request[CORS]
        dropped = ("accept-encoding",) if computes else ()
        headers = end_to_end(request.headers, *OF_THE_BODY_AS_SENT, *dropped)
        return Verdict(headers, computes, refusal)

    async def check_host(self, request: web.BaseRequest, *, wait: bool) -> None:
        """Raise ApiError for a `Host` that the bare server would refuse."""
        if request.method != "OPTIONS" and _came_over_loopback(request):
            await self._backend.check_host(self._child, request.headers.get("Host", ""), wait=wait)

    async def check_passing(self, request: web.BaseRequest, route: str) -> None:
        """Raise ApiError for a request that a layer keeps from the server."""
        try:
            for layer in self._chain.layers:
                layer.check_passing(request.method, route)
        except ApiError:
            if (refusal := await self._gate.refusal(request)) is not None:
                raise wrong_key(refusal.status) from None
            raise

    async def reply_of_a_layer(
        self, request: web.BaseRequest, route: str
    ) -> AsyncIterator[Chunk] | None:
        """Show a request to the layers that watch its route, and return the reply of one."""
        for layer in self._chain.layers:
            if not (layer.watched_routes and layer.watched_routes.fullmatch(route)):
                continue
            await self.check_host(request, wait=True)
            if request.method == "OPTIONS" or await self._gate.refusal(request) is not None:
                return None  # the server answers that itself
            headers = list(request.headers.items())
            passing = PassingRequest(request.method, route, request.query, headers, request[CORS])
            if (reply := await layer.before_passing(passing)) is not None:
                return reply
        return None


class Admission(Step):
    """Waits for the server's verdict on one request, and then goes on with the fixes' steps."""

    def __init__(
        self, verdict: "asyncio.Future[Verdict]", child: ChildClient, backend: Backend, chain: Chain
    ) -> None:
        self._verdict = verdict
        self._child = child
        self._backend = backend
        self._chain = chain

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        verdict = await self._verdict
        if (refusal := verdict.refusal) is not None:
            assert isinstance(refusal.body, bytes)
            yield request.chunk(refusal.body, Head(refusal.status, list(refusal.headers.items())))
            return
        request = replace(request, headers=verdict.headers)
        if verdict.computes:
            await self._backend.prepare(self._child, request)
            steps = await self._chain.after_admission()
        else:  # the fix that would have added this route is off
            steps = list(self._chain.without_fixes)
        async with Reply(steps, request) as reply:
            async for chunk in reply:
                yield chunk


def _with_bearer_key(request: web.BaseRequest) -> web.BaseRequest:
    """Anthropic's clients send their key in a header that chat completions may not read."""
    key = request.headers.get("X-Api-Key")
    if "Authorization" in request.headers or not key:
        return request
    return request.clone(headers=[*request.headers.items(), ("Authorization", f"Bearer {key}")])


def _came_over_loopback(request: web.BaseRequest) -> bool:
    own = request.transport and request.transport.get_extra_info("sockname")
    if not isinstance(own, tuple):  # a Unix socket
        return False
    return own[0] == "127.0.0.1" or ipaddress.ip_address(own[0].removeprefix("::ffff:")).is_loopback
