"""Sets again, after a restart, the LoRA scales and a router's loaded models that clients had set.

`POST /props` changes nothing in any build, and a router passes no LoRA scales on to its models.
"""

import json
from collections.abc import AsyncIterator
from dataclasses import dataclass

from fixserve import Chunk, record
from fixserve.gateway.api_state import ApiChange
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest, RequestState
from fixserve.gateway.retrying import cannot_resume
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import Body, at
from fixserve.protocol.sse import json_object
from fixserve_patches.llama_server.adapter import lora, router
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import Instance, chosen_instance

_LOAD = "/models/load"
_UNLOAD = "/models/unload"


@dataclass
class _StreamAdapters:
    """The adapters that a stream began with, or None if they changed before its first event."""

    adapters: list[Body] | None = None


class LoraScales(Layer):
    """Keeps the default scales over a restart, and a resumed stream on those that it began with."""

    place = Place.ATTEMPT

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        # Each POST sets all scales, so only the latest matters.
        self._change: ApiChange | None = None
        self._is_lost = False
        self._streams: set[RequestState] = set()

    def keeps_changes_to(self, method: str, route: str) -> bool:
        return (method, route) == ("POST", lora.ROUTE)

    async def note_change(self, change: ApiChange) -> None:
        self._change = change
        self._is_lost = False
        for state in self._streams:
            if not state.delivered:
                # It may have begun before the change, or may still wait for a slot.
                state.of_steps.get(_StreamAdapters).adapters = None

    async def after_restart(self) -> None:
        if self._change is None:
            return
        self._is_lost = True
        if await self._change.send_again(self.child, json.loads(self._change.data)) == 200:
            self._is_lost = False
            record(self.fix_id, "repaired", "set the LoRA scales again")

    def applies_to_model(self, model: Instance) -> bool:
        return lora.has_adapters(model)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        if self._change and self._is_lost:
            raise self._change.lost()
        if not (request.route in DIALECTS and request.streams) or request.body.get("lora"):
            async for chunk in call_next(request):
                yield chunk
            return
        instance = chosen_instance(request)
        self._streams.add(request.state)
        try:
            adapters = await lora.listed_adapters(self.child, instance, request.headers)
            if request.state.delivered:
                request = self._with_first_adapters(request, adapters)
            else:
                request.state.of_steps.get(_StreamAdapters).adapters = adapters
            async for chunk in call_next(request):
                yield chunk
        finally:
            self._streams.discard(request.state)

    def _with_first_adapters(
        self, request: GatewayRequest, defaults: list[Body] | None
    ) -> GatewayRequest:
        """Return the request that goes on with the scales that its stream began with."""
        first = request.state.of_steps.get(_StreamAdapters).adapters
        if first is None:
            raise cannot_resume("it was interrupted after the LoRA scales had changed")
        if lora.scales_in(first) == lora.scales_in(defaults):
            return request
        return request.with_fields(lora=lora.as_field(first))


class RouterModels(Layer):
    """Loads and unloads the models that clients had, after the router itself was restarted."""

    place = Place.ATTEMPT

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        # The latest change of each model.
        self._changes: dict[str, ApiChange] = {}
        # The models that were loaded in any way, the least recently used first.
        self._used: list[str] = []

    def keeps_changes_to(self, method: str, route: str) -> bool:
        return method == "POST" and route in (_LOAD, _UNLOAD)

    async def note_change(self, change: ApiChange) -> None:
        name = str(json_object(change.data).get("model"))
        # A client may load a model by one of its names and unload it by another.
        if entry := await router.entry_of(self.child, change.headers, name):
            name = str(entry["id"])
        self._changes[name] = change
        self._note_use(name, is_loaded=change.route == _LOAD)

    def applies_to_model(self, model: Instance) -> bool:
        return model.name is not None and not model.has_no_model

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        self._note_use(str(chosen_instance(request).name), is_loaded=True)
        async for chunk in call_next(request):
            yield chunk

    def _note_use(self, name: str, *, is_loaded: bool) -> None:
        self._used = [other for other in self._used if other != name]
        if is_loaded:
            self._used.append(name)

    async def after_restart(self) -> None:
        for name, change in list(self._changes.items()):
            if change.route == _LOAD:
                if name in await self._not_pushed_out(change):
                    await router.load(self.child, change.headers, name)
                    record(self.fix_id, "repaired", "loaded a model again that a client had loaded")
            elif name not in self._used:
                entry = await router.entry_of(self.child, change.headers, name)
                if entry and router.is_loaded(entry):  # as its preset loads it on start-up
                    await router.unload(self.child, change.headers, name)

    async def _not_pushed_out(self, change: ApiChange) -> list[str]:
        """Return the used models that fit --models-max. The router had unloaded the others."""
        most = at(await self.child.look("/props", change.headers), ("max_instances",))
        return self._used[-most:] if most else self._used
