"""A server with one model ignores the name. A router needs one of its own."""

from fixserve import record
from fixserve.gateway.backend import Call, Layer, Relay, Sink
from fixserve.host.settings import DEFAULT_MODEL
from fixserve.protocol.paths import objects_in
from fixserve_patches.llama_server.adapter.instance import setup_of
from fixserve_patches.llama_server.adapter.router import own_model


class ModelNames(Layer):
    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        name = call.body.get("model") or DEFAULT_MODEL
        is_alias = call.data and self.link.settings.names_own_model(name)
        if is_alias and (await setup_of(self.link, call)).is_router:
            listing = await self.link.look("/v1/models", call.headers) or {}
            is_listed = any(entry.get("id") == name for entry in objects_in(listing.get("data")))
            if not is_listed and (own := own_model(listing)):
                record(self.fix_id, "repaired", "named the loaded model", once=True)
                call = call.with_field("model", own)
        await onward(call, sink)
