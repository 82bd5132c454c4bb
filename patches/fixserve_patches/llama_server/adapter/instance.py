"""The run of a model that serves a request: the child itself, or one of a router's processes."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.child_process import ChildProcess
from fixserve.gateway.model import LoadedModel
from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.chunk import Headers
from fixserve.protocol.paths import at
from fixserve_patches.llama_server.adapter import router
from fixserve_patches.llama_server.adapter.flags import Flags
from fixserve_patches.llama_server.adapter.sampling import show_sampling
from fixserve_patches.llama_server.adapter.setup import USUAL_DRAFT, Setup, read_setup


@dataclass(eq=False)
class Instance(LoadedModel):
    """One run of a model, with the facts that are found once for it.

    In router mode it has the `name` of its model, and the `arguments` that it was started with.
    """

    flags: Flags
    setup: Setup
    name: str | None = None
    arguments: list[str] | None = None

    async def look(self, child: ChildClient, route: str, headers: Headers) -> Any:
        """Return the answer to a GET about this model, which does not load it."""
        return await child.look(router.route_for(self.name, route), headers)

    @property
    def has_no_model(self) -> bool:
        """Return whether it stands for a router's model that is unknown or could not be loaded."""
        return self.setup.is_router and not self.setup.context

    async def still_runs(self, child: ChildClient, headers: Headers) -> bool:
        """Return whether this very run has served all along, so that an error was its model's."""
        if not self.setup.is_router:
            return not self.process.ended.done()
        if self.has_no_model or self.name is None:
            return False
        answers = bool(await self.look(child, "/props", headers))
        return answers and await router.is_listed(child, headers, self.name, self.arguments)


@dataclass
class _Instances:
    """The instances of one child: its `own`, and those of a router's models by their names.

    `reading` lets one request read a model's file, and not each of those that came with it.
    """

    own: Instance | None = None
    by_name: dict[str, Instance] = field(default_factory=dict)
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class _RoutedTo:
    """The instance that a router was found to have for the model that a request names."""

    name: str = ""
    instance: Instance | None = None


@dataclass
class BeforeLoading:
    """The jobs that are done before a router loads a model, for which it may unload another."""

    jobs: list[Callable[[], Awaitable[None]]] = field(default_factory=list)


def chosen_instance(request: GatewayRequest) -> Instance:
    """Return the instance for which the steps of a request, or of its attempt, were chosen."""
    return cast(Instance, request.state.model)


async def setup_of(child: ChildClient, request: GatewayRequest) -> Setup:
    """Return the set-up of the instance that would serve a request now."""
    return (await instance_of(child, request)).setup


async def instance_of(child: ChildClient, request: GatewayRequest) -> Instance:
    """Return the instance that would serve a request now. A restart may give it another context."""
    own = await _of_child(child, request)
    name = request.body.get("model")
    if not (own.setup.is_router and isinstance(name, str)):
        return own
    routed = request.state.of_steps.get(_RoutedTo)
    if routed.instance is None or routed.name != name or routed.instance.process is not own.process:
        routed.instance = await _of_model(child, request, own, name)
        routed.name = name
    return routed.instance


def forget_instance(request: GatewayRequest) -> None:
    """Have the router asked anew which instance serves this request."""
    request.state.of_steps.get(_RoutedTo).instance = None


def another_in_this_attempt(request: GatewayRequest) -> GatewayRequest:
    """Return a further request that a step makes during an attempt, for the same instance.

    What either request finds out about that instance holds for both. If the new one had to ask the
    router itself, a question about it long after its end could load the model again.
    """
    routed = request.state.of_steps.get(_RoutedTo)
    another = request.as_another()
    another.state.of_steps.get(_RoutedTo, lambda: routed)
    return another


def slots_of(process: ChildProcess) -> int:
    """Return the number of slots that the child itself has, as far as that is known."""
    own = process.state.get(_Instances).own
    return own.setup.slots if own else 1


async def _of_child(child: ChildClient, request: GatewayRequest) -> Instance:
    while True:
        process = await child.supervisor.ready()
        known = process.state.get(_Instances)
        if known.own is not None:
            return known.own
        async with known.reading:
            if known.own is not None:
                return known.own
            props = await child.look("/props", request.headers)
            if process.ended.done():
                continue
            flags = getattr(child.backend, "flags", None)
            flags = flags or Flags(child.backend.arguments, child.backend.variables)
            setup = await asyncio.to_thread(read_setup, flags, props or {})
            instance = Instance(process, flags, setup)
            if props is not None:  # otherwise the server may have declined for this caller only
                await _find_draft(child, request, instance)
                known.own = instance
            return instance


async def _of_model(
    child: ChildClient, request: GatewayRequest, own: Instance, given_name: str
) -> Instance:
    """Return the instance of a router's model. This loads the model, if the request would."""
    entry = await router.entry_of(child, request.headers, given_name)
    if entry is None:
        return own
    name = str(entry["id"])
    instances = own.process.state.get(_Instances)
    known = instances.by_name
    if not router.is_loaded(entry):
        for job in child.state.get(BeforeLoading).jobs:
            await job()
    elif name in known and known[name].arguments == _arguments(entry):
        return known[name]
    if at(entry, ("status", "value")) == "loading":
        # Without autoload the router would not wait, and the request might slip in unchecked.
        await router.wait_while_loading(child, request.headers, name)
    props = await child.look(router.route_as_for(request, "/props", model=name), request.headers)
    arguments = _arguments(await router.entry_of(child, request.headers, name))
    flags = Flags(arguments[1:], child.backend.variables)
    if not props:
        return Instance(own.process, flags, own.setup, name, arguments)
    async with instances.reading:
        if name not in known or known[name].arguments != arguments:
            setup = replace(await asyncio.to_thread(read_setup, flags, props), is_router=True)
            instance = Instance(own.process, flags, setup, name, arguments)
            await _find_draft(child, request, instance)
            await asyncio.to_thread(show_sampling, flags, props)
            known[name] = instance
        return known[name]


def _arguments(entry: object) -> list[str]:
    """Return a model's arguments. They name a port, and so tell one run of it from the next."""
    return [str(word) for word in at(entry, ("status", "args")) or ()]


async def _find_draft(child: ChildClient, request: GatewayRequest, instance: Instance) -> None:
    """Look for a draft that no flag names, such as one that came with a download.

    Nothing has run yet, so the server answers at once.
    """
    if not instance.setup.draft and instance.setup.context:
        slots = await instance.look(child, "/slots", request.headers)
        if isinstance(slots, list) and any(slot.get("speculative") for slot in slots):
            instance.setup = replace(instance.setup, draft=USUAL_DRAFT)
