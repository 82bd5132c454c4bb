"""Adds the context size of a slot, which is what one request may use."""

from fixserve.gateway.backend import Layer
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body, at, objects_in
from fixserve_patches.llama_server.adapter.router import is_loaded, own_model, route_for
from fixserve_patches.shared.model_list import ROUTES, completed


class ModelList(Layer):
    """Puts the context size of each loaded model into the list of models."""

    read_routes = ROUTES

    async def edit_read(self, headers: Headers, reply: Body) -> Body:
        sizes = {}
        for entry in filter(is_loaded, objects_in(reply.get("data"))):
            props = await self.child.look(route_for(entry.get("id"), "/props"), headers)
            size = at(props, ("default_generation_settings", "n_ctx"))
            sizes[entry.get("id")] = size or at(entry, ("meta", "n_ctx"))
        return completed(reply, own_model(reply), sizes.get)
