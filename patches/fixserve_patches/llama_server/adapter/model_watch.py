"""Shows in the status which model llama-server has loaded."""

from dataclasses import dataclass

from fixserve.gateway.bodies import off_loop
from fixserve.gateway.child_client import ChildClient
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import Body, at
from fixserve.records import Model, sampling, show_model
from fixserve_patches.llama_server.adapter import router
from fixserve_patches.llama_server.adapter.flags import Flags
from fixserve_patches.llama_server.adapter.sampling import show_sampling
from fixserve_patches.llama_server.adapter.setup import alias_in


@dataclass
class _OwnProps:
    """The `/props` of one run of the server, which do not change."""

    props: Body | None = None


async def look_at_the_model(child: ChildClient, flags: Flags, headers: Headers) -> None:
    """Ask a server with one model once, and a router each time for the first that is loaded."""
    own = (await child.supervisor.ready()).state.get(_OwnProps)
    if own.props is None:
        own.props = await child.look("/props", headers)
        if own.props and not sampling():
            await off_loop(True, show_sampling, flags, own.props)
    if not own.props:
        return
    model = _model_in(own.props, alias_in(own.props)) or await _of_a_router(child, headers)
    show_model(lambda: model)


async def _of_a_router(child: ChildClient, headers: Headers) -> Model | None:
    loaded = filter(router.is_loaded, await router.entries_of(child, headers))
    name = next((str(entry.get("id")) for entry in loaded), None)
    if name is None:
        return None
    return _model_in(await child.look(router.route_for(name, "/props"), headers) or {}, name)


def _model_in(props: Body, name: str) -> Model | None:
    context = at(props, ("default_generation_settings", "n_ctx"))
    return Model(name, context) if context else None
