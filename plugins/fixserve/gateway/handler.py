"""Decides what becomes of each request that reaches the gateway."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.fix import Server
from fixserve.gateway.admission import OF_THE_BODY_AS_SENT, Admission, Checks, Verdict
from fixserve.gateway.api_key import KeyGuard
from fixserve.gateway.api_state import ApiChanges
from fixserve.gateway.backend import Backend
from fixserve.gateway.bodies import BodyParser
from fixserve.gateway.chain import Chain
from fixserve.gateway.child_client import Answer, ChildClient, end_to_end, target_of
from fixserve.gateway.client import Client, error_response
from fixserve.gateway.idle_memory import IdleMemory
from fixserve.gateway.journaling import Journaling
from fixserve.gateway.passthrough import CHILDS_STATUS, pass_edited, pass_through, pass_websocket
from fixserve.gateway.reports import Overview, Reports
from fixserve.gateway.request import GatewayRequest, RequestState
from fixserve.gateway.request_gate import DIGEST, RequestGate
from fixserve.gateway.sleep import Sleep
from fixserve.gateway.steps import Reply, Step, trace
from fixserve.host.selection import Decision
from fixserve.journal.entries import JOURNAL
from fixserve.journal.reporting import note_error
from fixserve.journal.snapshot import PAGES, ROUTES, shown_at
from fixserve.protocol.chunk import Chunk, Headers
from fixserve.protocol.privacy import is_private
from fixserve.protocol.sse import json_object
from fixserve.records import log_failure

# An admission that takes longer than this is waiting for the server to start.
_ADMISSION_SECONDS = 0.5


class Handler:
    """The gateway's request handler. `decisions` are those for the fixes that run in it."""

    def __init__(
        self, server: Server, decisions: Sequence[Decision], child: ChildClient, backend: Backend
    ) -> None:
        self._backend = backend
        self._child = child
        self._gate = RequestGate(child)
        self._changes = ApiChanges(child)
        self._parser = BodyParser()
        self._reports = Reports(server, decisions, child, backend)
        self._journaling = Journaling(child, backend)
        self._without_client: set[asyncio.Future[None]] = set()
        fixes = [decision.fix for decision in decisions if decision.active]
        self._chain = Chain(server, fixes, child, backend)
        self._checks = Checks(child, backend, self._chain, self._gate, bool(server.program))
        self._memory = IdleMemory(lambda: self.is_idle)
        self._key_guard = KeyGuard(child.settings.api_key, backend)
        self.sleep = Sleep(
            child, backend, self._gate, self._read_as_a_client, self._reports.refresh
        )

    @property
    def is_idle(self) -> bool:
        return not self._gate.requests

    async def overview(self) -> Overview:
        """Return what start-up says of the server, once that is ready."""
        return await self._reports.overview(self._chain.readers)

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        route = http.path.removeprefix(self._backend.prefix)
        if (own_answer := self._key_guard.own_answer(http, route)) is not None:
            return own_answer
        try:
            http = self._key_guard.admitted(http, route)
            response = await self._dispatch(http, route)
        except ApiError as error:
            self._journaling.note_refusal(http, route, error)
            dialect = self._backend.dialect(route.removesuffix("/count_tokens"))
            return error_response(http, error, dialect)
        except asyncio.CancelledError:  # a client may leave as soon as it has read an error
            self._journaling.note_status(http, route, http.get(CHILDS_STATUS, 200))
            raise
        finally:
            if http.body_exists:  # an open status page must not put this off
                self._memory.note_request_ended()
        self._journaling.note_status(http, route, response.status)
        return response

    async def _dispatch(self, http: web.BaseRequest, route: str) -> web.StreamResponse:
        """Answer a poll without waking the server, and keep it awake for any other request."""
        if not target_of(http).startswith("/"):
            raise ApiError("The request's target must be a path.", status=400)
        if http.method == "GET" and route in ROUTES:
            return await self._report(http, route)
        if self.sleep.is_a_poll(http, route):
            return await self.sleep.answer_poll(http, route, lambda: self._handle(http, route))
        self.sleep.check_before_waking(http)
        with self.sleep.request():
            return await self._handle(http, route)

    async def _handle(self, http: web.BaseRequest, route: str) -> web.StreamResponse:
        if route in self._backend.health_routes and not self._child.supervisor.is_ready:
            raise ApiError("The server is starting.", status=503, code="server_unavailable")
        if (reply := await self._checks.reply_of_a_layer(http, route)) is not None:
            return await _send(http, reply)
        is_websocket = http.headers.get("Upgrade", "").lower() == "websocket"
        reader = self._chain.readers.get(route) if http.method == "GET" else None
        if (http.method == "POST" or http.body_exists) and not (is_websocket or reader):
            return await self._handle_body(http, route)
        await self._checks.check_host(http, wait=True)
        await self._checks.check_passing(http, route)
        if is_websocket:
            return await pass_websocket(self._child, http)
        headers = end_to_end(http.headers, *OF_THE_BODY_AS_SENT)
        if reader:
            return await pass_edited(self._child, http, headers, reader.edit_read)
        return await pass_through(self._child, http, headers, b"")

    async def _read_as_a_client(self, route: str, headers: Headers) -> Answer:
        """Return what a client gets for a GET."""
        answer = await self._child.answer_to("GET", self._backend.prefix + route, headers)
        reader = self._chain.readers.get(route)
        if reader and answer.status == 200 and (reply := json_object(answer.body)):
            return answer._replace(body=json.dumps(await reader.edit_read(headers, reply)).encode())
        return answer

    async def _report(self, http: web.BaseRequest, route: str) -> web.Response:
        """Answer with the status, the metrics or a file of the status page."""
        await self._checks.check_host(http, wait=False)
        if route in PAGES:
            return await self._page(http, route)
        if (refusal := await self._gate.refusal_at_once(http)) is not None:
            return refusal
        return await self._reports.answer(route, end_to_end(http.headers, *OF_THE_BODY_AS_SENT))

    async def _page(self, http: web.BaseRequest, route: str) -> web.Response:
        """Serve the page, which has no data. A refused browser gets it too, to ask for the key."""
        try:
            refusal = await self._gate.refusal_at_once(http)
            status = 200 if refusal is None else refusal.status
        except ApiError as error:
            status = error.status
        body, kind = shown_at(route, {})
        return web.Response(status=status, body=body, headers={"Content-Type": kind})

    async def _handle_body(self, http: web.BaseRequest, route: str) -> web.StreamResponse:
        verdict = asyncio.ensure_future(self._checks.verdict_on(http, route))
        # Nobody awaits it if the client leaves first.
        verdict.add_done_callback(lambda done: done.cancelled() or done.exception())
        starts_early = await self._starts_early(http, route, verdict)
        if not starts_early and (refusal := (await verdict).refusal) is not None:
            return refusal
        with self._gate.memory(http):
            pieces = await self._gate.read_pieces(http)
            with self._gate.place(http):
                if starts_early or verdict.result().computes:
                    return await self._compute(http, await self._read(http, route, pieces), verdict)
                return await self._pass_on(http, route, verdict.result().headers, pieces)

    async def _starts_early(
        self, http: web.BaseRequest, route: str, verdict: "asyncio.Future[Verdict]"
    ) -> bool:
        """Return whether to read a request while the server starts, so that no stream is silent."""
        is_served = self._backend.computes(route) or self._chain.may_add(route)
        generates = bool(self._backend.dialect(route).limit_names)
        if not (http.method == "POST" and is_served and generates):
            return False
        await asyncio.wait([verdict], timeout=_ADMISSION_SECONDS)
        return not verdict.done() and self._gate.expects_to_admit(http)

    async def _pass_on(
        self, http: web.BaseRequest, route: str, headers: Headers, pieces: list[bytes]
    ) -> web.StreamResponse:
        """Pipe a request through that computes nothing. Layers hear of what it has set."""
        layers = [one for one in self._chain.layers if one.keeps_changes_to(http.method, route)]
        if not layers:
            return await pass_through(self._child, http, headers, pieces)
        listeners = [layer.note_change for layer in layers]
        return await self._changes.pass_on(http, route, b"".join(pieces), listeners)

    async def _read(self, http: web.BaseRequest, route: str, pieces: list[bytes]) -> GatewayRequest:
        """Return the request that the steps see. Its body is parsed here, and nowhere else."""
        state = RequestState(
            number=JOURNAL.next_number(),
            fingerprint=route.encode(errors="replace") + http[DIGEST],
            dialect_of=self._backend.dialect,
        )
        is_json = not pieces or pieces[0].lstrip().startswith(b"{")
        is_upload = http.content_type == "multipart/form-data" and not is_json
        bulk: Sequence[bytes] = pieces
        if not is_upload:
            state.json, bulk = await self._parser.parse(pieces)
        body = state.json.fields
        state.is_private = is_private(body, http.headers)
        headers = end_to_end(http.headers, *OF_THE_BODY_AS_SENT, "accept-encoding")
        return GatewayRequest(state, target_of(http), route, headers, body, bulk, None, is_upload)

    async def _compute(
        self, http: web.BaseRequest, request: GatewayRequest, verdict: "asyncio.Future[Verdict]"
    ) -> web.StreamResponse:
        admission = Admission(verdict, self._child, self._backend, self._chain)
        steps = [*self._chain.before_admission, admission]
        self._journaling.expect_entry(http, request)
        goes_on = self._backend.outlives_client(request)
        client = Client(http, request.state, goes_on=goes_on)
        if goes_on:
            await self._answer_to_the_end(request, client, steps)
        else:
            await self._answer(request, client, steps)
        await client.wait_until_read()
        assert client.response is not None
        return client.response

    async def _answer_to_the_end(
        self, request: GatewayRequest, client: Client, steps: Sequence[Step]
    ) -> None:
        """Answer a request whose work goes on if the client leaves."""
        work = asyncio.ensure_future(self._answer(request, client, steps))
        self._without_client.add(work)
        work.add_done_callback(self._without_client.discard)
        try:
            await asyncio.shield(work)
        finally:
            if not self._backend.outlives_client(request):  # `prepare` may have found that out
                work.cancel()

    async def _answer(self, request: GatewayRequest, client: Client, steps: Sequence[Step]) -> None:
        with self.sleep.request(), self._journaling.entry_for(request, client):
            try:
                await self._relay(request, client, steps)
            except Exception as error:
                failure = error if isinstance(error, ApiError) else _unexpected(error)
                if not client.has_begun:
                    raise failure from None
                note_error(request.state.number, failure)
                writer = request.state.writer
                events = (
                    writer.failure(failure) if writer else [request.dialect.error_event(failure)]
                )
                await client.end_with_error(failure.status, events)
            else:
                await client.end()
            finally:
                taken = " > ".join(request.state.steps_taken)
                trace.debug("fixserve: request %d took %s", request.state.number, taken)

    async def _relay(self, request: GatewayRequest, client: Client, steps: Sequence[Step]) -> None:
        seconds = self._chain.keep_alive_seconds
        with ExitStack() as stack:
            if seconds and request.body.get("stream") is True and request.dialect.limit_names:
                stack.enter_context(client.kept_alive(seconds))
            async with Reply(steps, request) as reply:
                await client.send(reply)


async def _send(http: web.BaseRequest, reply: AsyncIterator[Chunk]) -> web.StreamResponse:
    client = Client(http, RequestState(0))
    await client.send(reply)
    await client.end()
    assert client.response is not None
    return client.response


def _unexpected(error: Exception) -> ApiError:
    log_failure("relaying a request", error)
    message = f"The gateway failed with {type(error).__name__}. Its log says where; report that."
    return ApiError(message, code="gateway_failed")
