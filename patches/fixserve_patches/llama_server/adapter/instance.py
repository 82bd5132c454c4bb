"""The run of a model that serves a request: the child itself, or one of a router's processes."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from fixserve import attached
from fixserve.gateway.backend import Call, Child, ChildClient, Headers
from fixserve.protocol.paths import at
from fixserve_patches.llama_server.adapter import router
from fixserve_patches.llama_server.adapter.flags import Flags
from fixserve_patches.llama_server.adapter.setup import USUAL_DRAFT, Setup, read_setup

_NOTE = "instance"


@dataclass(eq=False)
class Instance:
    """Fixes keep what they know of a model's caches under this key.

    In router mode it has the `name` of its model, and the `arguments` that it was started with.
    """

    child: Child
    flags: Flags
    setup: Setup
    name: str | None = None
    arguments: list[str] | None = None

    async def look(self, link: ChildClient, route: str, headers: Headers) -> Any:
        """A GET that loads no model."""
        return await link.look(router.route_for(self.name, route), headers)

    @property
    def has_no_model(self) -> bool:
        """Whether it stands for a router's model that is unknown or could not be loaded."""
        return self.setup.is_router and not self.setup.context

    async def still_runs(self, link: ChildClient, headers: Headers) -> bool:
        """Whether this very run has served all along, so that an error came from its model."""
        if not self.setup.is_router:
            return not self.child.ended.done()
        if self.has_no_model or self.name is None:
            return False
        answers = bool(await self.look(link, "/props", headers))
        return answers and await router.is_listed(link, headers, self.name, self.arguments)


_known: WeakKeyDictionary[Child, dict[str | None, Instance]] = WeakKeyDictionary()


async def setup_of(link: ChildClient, call: Call) -> Setup:
    return (await instance_of(link, call)).setup


async def instance_of(link: ChildClient, call: Call) -> Instance:
    """Asked again after a restart, which may fit the context to the memory anew."""
    own, name = await _of_child(link, call), call.body.get("model")
    if not (own.setup.is_router and isinstance(name, str)):
        return own
    noted: tuple[str, Instance] | None = call.state.notes.get(_NOTE)
    if noted is None or noted[0] != name or noted[1].child is not own.child:
        noted = call.state.notes[_NOTE] = name, await _of_model(link, call, own, name)
    return noted[1]


def slots_of(child: Child) -> int:
    return _known[child][None].setup.slots if child in _known else 1


def on_loading(link: ChildClient) -> list[Callable[[], Awaitable[None]]]:
    """What is done before a router loads a model, for which it may unload another."""
    return attached(link, "on_loading", list)


def forget_instance(call: Call) -> None:
    """Its next attempt goes to another."""
    call.state.notes.pop(_NOTE, None)


async def _of_child(link: ChildClient, call: Call) -> Instance:
    child = await link.supervisor.ready()
    while child not in _known:
        props = await link.look("/props", call.headers)
        if child.ended.done():
            child = await link.supervisor.ready()
            continue
        flags = getattr(link.backend, "flags", None)
        flags = flags or Flags(link.backend.arguments, link.backend.variables)
        instance = Instance(child, flags, await asyncio.to_thread(read_setup, flags, props or {}))
        if props is None:  # declined for this caller only, perhaps
            return instance
        await _find_draft(link, call, instance)
        _known.setdefault(child, {None: instance})
    return _known[child][None]


async def _of_model(link: ChildClient, call: Call, own: Instance, name: str) -> Instance:
    """It loads the model, if the request would."""
    if (entry := await router.entry_of(link, call.headers, name)) is None:
        return own
    known, name = _known[own.child], str(entry["id"])
    if router.is_loaded(entry) and name in known and known[name].arguments == _arguments(entry):
        return known[name]
    for prepare in () if router.is_loaded(entry) else on_loading(link):
        await prepare()
    if at(entry, ("status", "value")) == "loading":
        # Without autoload the router would not wait, and the request might slip in unchecked.
        await router.wait_while_loading(link, call.headers, name)
    props = await link.look(router.route_as_for(call, "/props", model=name), call.headers)
    arguments = _arguments(await router.entry_of(link, call.headers, name))
    flags = Flags(arguments[1:], link.backend.variables)
    if not props:
        return Instance(own.child, flags, own.setup, name, arguments)
    setup = replace(await asyncio.to_thread(read_setup, flags, props), is_router=True)
    instance = Instance(own.child, flags, setup, name, arguments)
    await _find_draft(link, call, instance)
    if name not in known or known[name].arguments != arguments:
        known[name] = instance
    return known[name]


def _arguments(entry: object) -> list[str]:
    """They name a port, and so tell one run of a model from the next."""
    return [*map(str, at(entry, ("status", "args")) or ())]


async def _find_draft(link: ChildClient, call: Call, instance: Instance) -> None:
    """As one that came with a download. Nothing has run yet, so the answer is prompt."""
    if not instance.setup.draft and instance.setup.context:
        slots = await instance.look(link, "/slots", call.headers)
        if isinstance(slots, list) and any(slot.get("speculative") for slot in slots):
            instance.setup = replace(instance.setup, draft=USUAL_DRAFT)
