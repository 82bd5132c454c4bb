"""The layer of `messages-api`."""

from collections.abc import AsyncIterator, Collection
from typing import ClassVar

from fixserve import Chunk
from fixserve.gateway.bodies import off_loop, whole_body
from fixserve.gateway.request import GatewayRequest, PassingRequest
from fixserve.gateway.steps import CallNext
from fixserve.host.settings import DEFAULT_MODEL
from fixserve.protocol.anthropic.request import as_chat
from fixserve.protocol.anthropic.writer import MessageWriter
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body
from fixserve_patches.gateway import one_model
from fixserve_patches.gateway.edge import Edge, own_reply
from fixserve_patches.shared.messages_extras import TELL_PROMPT_SIZE


class MessagesApi(Edge):
    """Serves Anthropic's Messages, the count of their tokens, and the entry of one model."""

    added_routes: ClassVar[Collection[str]] = ("/v1/messages", "/v1/messages/count_tokens")
    watched_routes = one_model.ROUTE
    # A message's first event has the size of its prompt. With this field, a chat's has it too.
    tells_prompt_size: ClassVar[str] = TELL_PROMPT_SIZE

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        given = await whole_body(request)
        chat = await off_loop(bool(request.bulk), self._chat_for, given)
        model = given.get("model") or DEFAULT_MODEL
        writer = MessageWriter(
            model,
            given,
            names_servers_model=self.names_servers_model,
            knows_cut_calls=_is_claude_code(request.headers),
        )
        if request.route.endswith("/count_tokens"):
            yield await self.counted(request, chat, writer, call_next)
            return
        async for chunk in self.answer(request, chat, writer, call_next):
            yield chunk

    async def before_passing(self, request: PassingRequest) -> AsyncIterator[Chunk] | None:
        found = one_model.ROUTE.fullmatch(request.route)
        if found is None or request.method != "GET":
            return None
        listing = await self.listing(request.headers)
        return own_reply(request, one_model.entry_for(found["id"], listing, self.child.settings))

    async def listing(self, headers: Headers) -> Body:
        """Return the list of models that a client would get."""
        return await self.child.look("/v1/models", headers) or {}

    def _chat_for(self, given: Body) -> Body:
        chat = as_chat(given, self.note_left_out)
        if given.get("stream"):
            chat[self.tells_prompt_size] = True
        return self.for_server(chat, given)


def _is_claude_code(headers: Headers) -> bool:
    """Return whether the client runs no cut call, and after an error would ask for no stream."""
    return any(name.lower() == "user-agent" and "claude-cli/" in value for name, value in headers)
