"""Makes a whole chat completion of a stream, for the fixes that have to see a reply grow."""

from collections.abc import AsyncIterable
from dataclasses import replace

from fixserve import Chunk
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol import sse
from fixserve.protocol.chat_writer import whole_completion
from fixserve.protocol.events import Reasoning
from fixserve.protocol.openai import prefill_of, with_reasoning_tokens
from fixserve.protocol.paths import Body, at, replaced
from fixserve_patches.llama_server.adapter.conversations import HEADER

_MANY_EVENTS = 1024


def without_conversation(request: GatewayRequest) -> GatewayRequest:
    """Return a request whose stream does not take the place of its conversation's own."""
    return replace(request, headers=[pair for pair in request.headers if pair[0].lower() != HEADER])


def can_be_streamed(chat: Body) -> bool:
    """Return False for a chat of which a stream would lose something, or which it would refuse."""
    return not any(chat.get(name) for name in ("logprobs", "n_probs", "verbose", "echo"))


def as_stream(request: GatewayRequest) -> GatewayRequest:
    """Return the request for a stream with its token counts, in place of a whole reply."""
    streamed = request.with_fields(stream=True, stream_options={"include_usage": True})
    return without_conversation(streamed)


async def as_whole_reply(request: GatewayRequest, stream: AsyncIterable[Chunk]) -> Chunk:
    """Return the whole reply that a stream adds up to, or the error that has ended it."""
    first, *events = [chunk async for chunk in stream]
    assert first.head is not None
    if first.is_whole:  # the server has refused it
        return first
    head = first.head.for_success(is_stream=False)
    for event in events:
        if event.error:
            code = at(event.json, ("error", "code"))
            status = code if isinstance(code, int) and 400 <= code < 600 else 500
            return request.chunk(sse.encode_json(event.json), replace(head, status=status))
    return request.chunk(await off_loop(len(events) > _MANY_EVENTS, _joined, events), head)


def _joined(events: list[Chunk]) -> bytes:
    reasoning_tokens = sum(Reasoning in map(type, event.content) for event in events)
    return sse.encode_json(with_reasoning_tokens(whole_completion(events), reasoning_tokens))


def with_prefill(whole: Chunk, chat: Body) -> Chunk:
    """Return a whole reply that repeats the chat's prefill, as the server's own would."""
    prefill = prefill_of(chat)
    if not prefill or whole.status != 200:
        return whole

    def repeating(reply: Body) -> Body:
        for index in range(len(reply["choices"])):
            place = ("choices", index, "message", "content")
            reply = replaced(reply, place, prefill + at(reply, place))
        return reply

    return whole.edited(repeating)
