"""Leaves a message's prefill out of its reply."""

from collections.abc import AsyncIterator

from fixserve import Chunk
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.translation import PREFILL
from fixserve_patches.llama_server.adapter.streams import as_stream, as_whole_reply


class Prefill(Layer):
    """Makes a whole reply of a stream, since the server repeats a prefill only in a whole reply."""

    place = Place.ATTEMPT

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.is_chat and bool(request.body.get(PREFILL)) and not request.streams

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        yield await as_whole_reply(request, call_next(as_stream(request)))
