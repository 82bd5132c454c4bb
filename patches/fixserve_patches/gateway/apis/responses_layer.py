"""The layer of `responses-api`."""

import time
from collections.abc import Collection, Iterator
from functools import partial
from typing import ClassVar

from fixserve import ApiError, RequestError, record
from fixserve.gateway.backend import Call, ChildClient, Head, Layer, Relay, Sink, off_loop
from fixserve.gateway.bodies import whole_body, with_whole_body
from fixserve.protocol import sse
from fixserve.protocol.paths import Body
from fixserve.protocol.responses import Responses
from fixserve_patches.gateway.apis.errors import error_told_by
from fixserve_patches.gateway.apis.owners import owner_of
from fixserve_patches.gateway.apis.responses_finishing import Finisher
from fixserve_patches.gateway.apis.responses_reply import ResponseWriter
from fixserve_patches.gateway.apis.responses_request import PlainRequest, as_chat
from fixserve_patches.gateway.apis.responses_store import ResponseStore
from fixserve_patches.gateway.apis.translation import QUIET_SECONDS, translate


class ResponsesApi(Layer):
    """`own_kinds` are the tools and items that the server has its own way with.

    Its `private_events` become comments, since clients that check types would refuse them.
    """

    added_routes: ClassVar[tuple[str, ...]] = ("/v1/responses",)
    own_kinds: ClassVar[tuple[str, ...]] = ()
    private_events: ClassVar[tuple[str, ...]] = ()

    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        self.store = ResponseStore()

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        if not isinstance(call.dialect, Responses):
            return await onward(call, sink)
        is_own = await self.uses_own_route(call)
        given = await whole_body(call)
        owner = owner_of(call.headers)
        try:
            whole = self.expanded(given, owner)
            read = partial(PlainRequest, whole, self._left_out, self.own_kinds)
            plain = await off_loop(bool(call.bulk), read)
        except RequestError:
            if not is_own:
                raise
            return await onward(call, sink)  # the server may take it, and has its own words if not
        may_use_disk = bool(self.link.settings.disk_cache_bytes) and not call.state.is_private
        keep = partial(self.keep, whole, owner, may_use_disk=may_use_disk)
        finisher = Finisher(given, plain.tools, keep)
        reply = _Reply(sink, call, finisher, self.private_events, is_own=is_own)
        try:
            if not is_own:
                chat = await off_loop(bool(call.bulk), as_chat, plain.body)
                # Where the server has such a route, the reply names the model as that would.
                has_route = await self.backend.has_route(self.link, call.route)
                writer = ResponseWriter(finisher, names_servers_model=has_route)
                return await translate(call, chat, writer, reply, onward)
            is_same = plain.body == given
            return await onward(call if is_same else await with_whole_body(call, plain.body), reply)
        except ApiError as error:
            if not reply.has_begun:
                raise
            return await reply.send(finisher.failure(error))

    async def uses_own_route(self, call: Call) -> bool:
        """Returns whether the request goes to the server's own route, rather than as a chat."""
        return await self.backend.has_route(self.link, call.route)

    def _left_out(self, what: str) -> None:
        record(self.fix_id, "warned", f"left out {what}", once=True)

    def expanded(self, request: Body, owner: bytes) -> Body:
        """Returns the request with the stored items that it refers to."""
        return self.store.expanded(request, owner)

    def keep(self, request: Body, owner: bytes, response: Body, *, may_use_disk: bool) -> None:
        """Stores a finished response, unless its request says not to."""
        if request.get("store") is False:
            return
        if not self.store.keep(request, response, owner, may_use_disk=may_use_disk):
            record(self.fix_id, "warned", "a response is too large to be stored")


class _Reply(Sink):
    """Has the reply finished, if it is the server's own."""

    def __init__(
        self,
        onward: Sink,
        call: Call,
        finisher: Finisher,
        private_events: Collection[str],
        *,
        is_own: bool,
    ) -> None:
        super().__init__(onward)
        self._call = call
        self._finisher = finisher
        self._private_events = private_events
        self._is_own = is_own
        self._sent_at = time.monotonic()
        self.has_begun = False

    async def whole(self, head: Head, data: bytes) -> None:
        chunk = self._call.chunk(data)
        if self._is_own and "output" in chunk.json:
            data = chunk.edited(self._finisher.response)
        elif self._is_own and head.status >= 400 and "detail" in chunk.json:  # FastAPI's own form
            data = chunk.edited(lambda reply: {**reply, **error_told_by(reply, head.status).body()})
        await self.onward.whole(head, data)

    async def begin(self, head: Head) -> None:
        self.has_begun = True
        await self.onward.begin(head)

    async def event(self, data: bytes) -> None:
        if not self._is_own:
            return await self.onward.event(data)
        if (kind := (chunk := self._call.chunk(data)).json.get("type")) in self._private_events:
            await self.onward.event(b": %s\n\n" % sse.data_of(data).replace(b"\n", b" "))
        elif kind:
            await self.send(self._finisher.events(chunk.json))
        else:
            await self.onward.event(data)
        if time.monotonic() - self._sent_at > QUIET_SECONDS:
            await self.send(self._finisher.still_working())
        return None

    async def send(self, events: Iterator[Body]) -> None:
        for event in events:
            self._sent_at = time.monotonic()
            await self.onward.event(sse.encode(dict(event), named=True))
