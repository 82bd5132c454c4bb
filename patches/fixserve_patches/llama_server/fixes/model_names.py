"""A server with one model ignores the name. A router needs one of its own."""

from collections.abc import AsyncIterator

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.host.settings import DEFAULT_MODEL
from fixserve.protocol.paths import objects_in
from fixserve_patches.llama_server.adapter.instance import setup_of
from fixserve_patches.llama_server.adapter.router import own_model


class ModelNames(Layer):
    """Puts the name of a router's loaded model in place of `default_model` or an alias."""

    place = Place.EDGE

    def applies_to(self, request: GatewayRequest) -> bool:
        name = request.body.get("model") or DEFAULT_MODEL
        return not request.is_upload and self.child.settings.names_own_model(name)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        if (await setup_of(self.child, request)).is_router:
            name = request.body.get("model") or DEFAULT_MODEL
            listing = await self.child.look("/v1/models", request.headers) or {}
            is_listed = any(entry.get("id") == name for entry in objects_in(listing.get("data")))
            own = own_model(listing)
            if own and not is_listed:
                record(self.fix_id, "repaired", "named the loaded model", once=True)
                request = request.with_fields(model=own)
        async for chunk in call_next(request):
            yield chunk
