"""The layer of `responses-api`."""

import re
from collections.abc import AsyncIterator, Collection
from functools import partial
from typing import ClassVar

from fixserve import Chunk, record
from fixserve.gateway.bodies import off_loop, whole_body
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest, PassingRequest
from fixserve.gateway.steps import CallNext
from fixserve.host.settings import DEFAULT_MODEL
from fixserve.protocol.paths import Body, at
from fixserve.protocol.responses.input_items import page_of
from fixserve.protocol.responses.request import PlainRequest
from fixserve.protocol.responses.tools import Tools
from fixserve.protocol.responses.writer import ResponseWriter
from fixserve_patches.gateway.edge import Edge, own_reply
from fixserve_patches.gateway.response_store import ResponseStore, owner_of

_TOO_LONG = "context_length_exceeded"
_STORED = re.compile(
    r"(/v1)?/responses/(?!compact$|input_tokens$)(?P<id>[^/]+)(?P<part>/input_items|/cancel)?"
)


class ResponsesApi(Edge):
    """Serves OpenAI's Responses, the count of their tokens, and those that are stored."""

    added_routes: ClassVar[Collection[str]] = (
        *("/v1/responses", "/v1/responses/input_tokens"),
        *("/responses", "/responses/input_tokens"),
    )
    watched_routes = _STORED
    # Reasoning is also given as its own summary.
    has_summaries: ClassVar[bool] = False

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self.store = ResponseStore()

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        given = await whole_body(request)
        expanded = self.store.expanded(given, owner_of(request.headers))
        async for chunk in await self.reply_to(request, given, expanded, call_next):
            yield chunk

    async def reply_to(
        self, request: GatewayRequest, given: Body, expanded: Body, call_next: CallNext
    ) -> AsyncIterator[Chunk]:
        """Return the reply to a request. In `expanded` it has the stored items that it names."""
        tools, chat = await off_loop(bool(request.bulk), self._read, expanded)
        writer = self.writer_for(request, given, expanded, tools)
        if request.route.endswith("/input_tokens"):
            return _only(await self.counted(request, chat, writer, call_next))
        if given.get("truncation") == "auto":
            return self._truncating(request, chat, writer, call_next)
        return self.answer(request, chat, writer, call_next)

    async def _truncating(
        self, request: GatewayRequest, chat: Body, writer: ResponseWriter, call_next: CallNext
    ) -> AsyncIterator[Chunk]:
        """Yield the reply to a chat, which loses its oldest turns until it fits the context."""
        shorter = _without_the_older_half(chat)
        async for chunk in self.answer(request, chat, writer, call_next):
            is_too_long = chunk.status == 400 and at(chunk.json, ("error", "code")) == _TOO_LONG
            if is_too_long and shorter is not None:
                async for other in self._truncating(request, shorter, writer, call_next):
                    yield other
            else:
                yield chunk

    def writer_for(
        self, request: GatewayRequest, given: Body, expanded: Body, tools: Tools
    ) -> ResponseWriter:
        """Return the writer of a request's response, which has that stored once it is finished."""
        return ResponseWriter(
            given.get("model") or DEFAULT_MODEL,
            given,
            tools,
            partial(
                self._keep,
                given,
                expanded,
                owner=owner_of(request.headers),
                is_private=request.state.is_private,
            ),
            names_servers_model=self.names_servers_model,
            has_summaries=self.has_summaries,
        )

    async def before_passing(self, request: PassingRequest) -> AsyncIterator[Chunk] | None:
        found = _STORED.fullmatch(request.route)
        assert found is not None
        owner = owner_of(request.headers)
        action = (request.method, found["part"])
        # A response is stored only once it has finished, so there is nothing to cancel.
        if action in (("GET", None), ("POST", "/cancel")):
            body = self.store.response(found["id"], owner)
        elif action == ("GET", "/input_items"):
            body = page_of(self.store.input_items(found["id"], owner), found["id"], request.query)
        elif action == ("DELETE", None):
            self.store.delete(found["id"], owner)
            body = {"id": found["id"], "object": "response.deleted", "deleted": True}
        else:
            return None
        return own_reply(request, body)

    def _read(self, expanded: Body) -> tuple[Tools, Body]:
        plain = PlainRequest(expanded, self.note_left_out)
        return plain.tools, self.for_server(plain.as_chat(), expanded)

    def _keep(
        self, given: Body, expanded: Body, response: Body, *, owner: bytes, is_private: bool
    ) -> None:
        if given.get("store") is False:
            return
        may_use_disk = bool(self.child.settings.disk_cache_bytes) and not is_private
        if not self.store.keep(given, expanded, response, owner, may_use_disk=may_use_disk):
            record(self.fix_id, "warned", "a response is too large to be stored")


def _without_the_older_half(chat: Body) -> Body | None:
    """Return a chat without half of its turns, or None if it has one. The instructions stay."""
    messages = chat["messages"]
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if len(starts) < 2:
        return None
    return {**chat, "messages": [*messages[: starts[0]], *messages[starts[len(starts) // 2] :]]}


async def _only(chunk: Chunk) -> AsyncIterator[Chunk]:
    yield chunk
