"""Adds the context size of a slot, which is what one request may use."""

from urllib.parse import urlencode

from fixserve.gateway.backend import Headers, Layer
from fixserve.protocol.paths import Body, at, objects_in
from fixserve_patches.features.model_list import ROUTES, completed
from fixserve_patches.llama_server.adapter.router import is_loaded, own_model


class ModelList(Layer):
    read_routes = ROUTES

    async def edit_read(self, headers: Headers, reply: Body) -> Body:
        sizes = {}
        for entry in filter(is_loaded, objects_in(reply.get("data"))):
            query = urlencode({"model": entry.get("id"), "autoload": "false"})
            props = await self.link.look(f"/props?{query}", headers)  # it may want a key
            size = at(props, ("default_generation_settings", "n_ctx"))
            sizes[entry.get("id")] = size or at(entry, ("meta", "n_ctx"))
        return completed(reply, own_model(reply), sizes.get)
