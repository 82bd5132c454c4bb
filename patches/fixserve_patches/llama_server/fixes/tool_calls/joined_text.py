"""Tells an example from a call in a reply that is not streamed, where the server hides its place.

Under Ling 3.0's template text may follow a call, and the server joins it to the text before. Only
a stream shows that a call stood in a code block, so the reply is made of a stream.
"""

from collections.abc import AsyncIterator

from fixserve import Chunk
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.openai import prefill_of
from fixserve_patches.llama_server.adapter.instance import Instance
from fixserve_patches.llama_server.adapter.streams import as_stream, as_whole_reply
from fixserve_patches.shared.tool_calls.options import tool_options_of


class JoinedText(Layer):
    """Asks for a stream in place of a whole reply."""

    # Here a request that is interrupted simply starts over.
    place = Place.ATTEMPT

    def applies_to_model(self, model: Instance) -> bool:
        return model.setup.joins_text_around_calls

    def applies_to(self, request: GatewayRequest) -> bool:
        # The server repeats a prefill in a whole reply, and leaves it out of a stream.
        is_whole_chat = request.is_chat and not request.streams and prefill_of(request.body) is None
        return is_whole_chat and bool(tool_options_of(request.body).tools)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        whole = await as_whole_reply(request, call_next(as_stream(request)))
        if whole.status < 500:
            yield whole
            return
        # A stream can fail in the parser where a whole reply does not.
        async for chunk in call_next(request):
            yield chunk
