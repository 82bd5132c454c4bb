"""Adds the context size of a slot, which is what one request may use."""

from fixserve.gateway.backend import Layer
from fixserve.gateway.child_client import ChildClient
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body, at, objects_in
from fixserve_patches.llama_server.adapter.router import is_loaded, own_model, route_for
from fixserve_patches.shared.model_list import ROUTES, completed


class ModelList(Layer):
    """Puts the context size of each loaded model into the list of models."""

    read_routes = ROUTES

    async def edit_read(self, headers: Headers, reply: Body) -> Body:
        return await with_context_sizes(self.child, headers, reply)


async def with_context_sizes(child: ChildClient, headers: Headers, listing: Body) -> Body:
    """Return the server's list of models with all that clients look for."""
    sizes = {}
    for entry in filter(is_loaded, objects_in(listing.get("data"))):
        props = await child.look(route_for(entry.get("id"), "/props"), headers)
        size = at(props, ("default_generation_settings", "n_ctx"))
        sizes[entry.get("id")] = size or at(entry, ("meta", "n_ctx"))
    return completed(listing, own_model(listing), sizes.get)
