"""Makes a whole chat completion of a stream, for the fixes that have to see a reply grow."""

from collections.abc import AsyncIterable
from dataclasses import replace

from fixserve import Chunk
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol import sse
from fixserve.protocol.chat_writer import whole_completion
from fixserve.protocol.paths import at
from fixserve_patches.llama_server.adapter.conversations import HEADER


def without_conversation(request: GatewayRequest) -> GatewayRequest:
    """Return a request whose stream does not take the place of its conversation's own."""
    return replace(request, headers=[pair for pair in request.headers if pair[0].lower() != HEADER])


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
    return request.chunk(sse.encode_json(whole_completion(events)), head)
