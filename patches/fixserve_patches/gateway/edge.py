"""The edge, where another API's request becomes a chat completion, and the reply goes back."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, ClassVar

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.bodies import off_loop, with_whole_body
from fixserve.gateway.request import GatewayRequest, PassingRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol import sse
from fixserve.protocol.chunk import Head
from fixserve.protocol.openai import CHAT_ROUTE
from fixserve.protocol.paths import Body, without
from fixserve.protocol.request import PLAIN
from fixserve.protocol.translation import ReplyWriter
from fixserve_patches.shared.history.content import joined
from fixserve_patches.shared.messages_extras import COUNT_ONLY, TELL_PROMPT_SIZE


class Edge(Layer):
    """Serves `added_routes` from chat completions. A subclass reads one API's requests.

    A server that has routes of its own for that API overrides `for_server` and `count_tokens`,
    so that a request means what it means there.
    """

    place = Place.EDGE
    # A reply names the model as the server does, and not as the request did.
    names_servers_model: ClassVar[bool] = False
    # The server's own route reads a body of any Content-Type, though its route for chats does not.
    takes_any_type: ClassVar[bool] = False

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.route in self.added_routes

    def for_server(self, chat: dict[str, Any], given: Body) -> Body:
        """Return a chat completion in the server's own terms. `given` is the client's request."""
        chat["messages"] = [
            {**message, "content": joined(message["content"], "\n")} for message in chat["messages"]
        ]
        return chat

    def target_for(self, request: GatewayRequest, route: str) -> str:
        """Return the target of one of the server's routes. Some refuse a URL with a query."""
        return self.backend.prefix + route

    async def count_tokens(self, request: GatewayRequest, chat: Body, call_next: CallNext) -> Chunk:
        """Return the server's reply with the `input_tokens` of a chat, or its error."""
        counting = {**chat, COUNT_ONLY: True, "max_tokens": 1}
        return await self.ask(request, CHAT_ROUTE, counting, call_next)

    async def ask(
        self, request: GatewayRequest, route: str, body: Body, call_next: CallNext
    ) -> Chunk:
        """Return the whole reply that the later steps give for this body on that route."""
        chunks = await call_next(await self._sent_to(request, route, body)).collect()
        return chunks[0]

    async def answer(
        self, request: GatewayRequest, chat: Body, writer: ReplyWriter, call_next: CallNext
    ) -> AsyncIterator[Chunk]:
        """Yield the reply to a chat completion, as `writer` writes it."""
        request.state.writer = writer
        is_stream = False
        async for chunk in call_next(await self._sent_to(request, CHAT_ROUTE, chat)):
            if chunk.head is None:
                if sse.has_data(chunk) and (events := writer.translate_event(chunk)):
                    yield request.chunk(b"".join(events))
            elif chunk.head.is_stream:
                is_stream = True
                yield chunk
            elif chunk.status != 200 or chunk.error:
                yield _refusal(request, writer, chunk)
            else:
                whole = await off_loop(chunk.is_large, writer.translate_whole, chunk)
                yield request.chunk(whole, chunk.head)
        if is_stream:
            yield request.chunk(b"".join(writer.translate_end()))

    async def counted(
        self, request: GatewayRequest, chat: Body, writer: ReplyWriter, call_next: CallNext
    ) -> Chunk:
        """Return the reply that tells the size of a chat's prompt."""
        chat = without(chat, "stream", "stream_options", TELL_PROMPT_SIZE)
        reply = await self.count_tokens(request, chat, call_next)
        if "input_tokens" not in reply.json:
            return _refusal(request, writer, reply)
        count = writer.token_count(reply.json["input_tokens"])
        return request.chunk(sse.encode_json(count), reply.head)

    def note_left_out(self, what: str) -> None:
        """Record a part of a request that no local model can use."""
        record(self.fix_id, "warned", f"left out {what}", once=True)

    async def _sent_to(self, request: GatewayRequest, route: str, body: Body) -> GatewayRequest:
        changed = await with_whole_body(request, body)
        if self.takes_any_type:
            others = [pair for pair in changed.headers if pair[0].lower() != "content-type"]
            changed = replace(changed, headers=[*others, ("Content-Type", "application/json")])
        return replace(changed, route=route, target=self.target_for(request, route))


async def own_reply(request: PassingRequest, body: Body) -> AsyncIterator[Chunk]:
    """Yield the gateway's own reply to a request that computes nothing."""
    head = Head(200, request.cors).for_success(is_stream=False)
    yield Chunk.of(sse.encode_json(body), PLAIN, head)


def _refusal(request: GatewayRequest, writer: ReplyWriter, chunk: Chunk) -> Chunk:
    assert chunk.head is not None
    status, data = writer.translate_refusal(chunk)
    return request.chunk(data, replace(chunk.head.for_success(is_stream=False), status=status))
