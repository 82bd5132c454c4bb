"""Sets again, after a restart, the LoRA scales and a router's loaded models that clients had set.

`POST /props` changes nothing in any build, and a router passes no LoRA scales on to its models.
"""

import json
from dataclasses import dataclass

from fixserve import record
from fixserve.gateway.backend import ApiChange, Call, ChildClient, Layer, Relay, Sink
from fixserve.gateway.call import RequestState
from fixserve.gateway.retrying_response import cannot_resume
from fixserve.protocol.paths import Body, at
from fixserve.protocol.sse import json_object
from fixserve_patches.llama_server.adapter import lora, router
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import instance_of
from fixserve_patches.llama_server.adapter.version import is_numbered

_LOAD = "/models/load"
_UNLOAD = "/models/unload"
_STREAM_NOTE = "adapters of the stream"


@dataclass
class _StreamAdapters:
    """The adapters that a stream began with. None if they were changed before its first event."""

    adapters: list[Body] | None


class LoraScales(Layer):
    """Keeps the default scales over a restart, and a resumed stream on those that it began with."""

    per_attempt = True

    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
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
                state.notes[_STREAM_NOTE] = _StreamAdapters(None)

    async def after_restart(self) -> None:
        if self._change is None:
            return
        self._is_lost = True
        if await self._change.send_again(self.link, json.loads(self._change.data)) == 200:
            self._is_lost = False
            record(self.fix_id, "repaired", "set the LoRA scales again")

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        instance = await instance_of(self.link, call)
        if self._change and self._is_lost:
            raise self._change.lost()
        is_stream = call.route in DIALECTS and call.request.streams
        if not (is_stream and lora.has_adapters(instance)) or self._names_adapters(call):
            await onward(call, sink)
            return
        self._streams.add(call.state)
        try:
            adapters = await lora.listed_adapters(self.link, instance, call.headers)
            if call.state.delivered:
                call = self._with_first_adapters(call, adapters)
            else:
                call.state.notes[_STREAM_NOTE] = _StreamAdapters(adapters)
            await onward(call, sink)
        finally:
            self._streams.discard(call.state)

    def _takes_extra_params(self) -> bool:
        return not is_numbered(self.backend.version)

    def _names_adapters(self, call: Call) -> bool:
        dialect = DIALECTS[call.route]
        if dialect.passes_on_fields and call.body.get("lora"):
            return True
        has_extra_params = bool(dialect.counted_at) and self._takes_extra_params()
        return has_extra_params and bool(at(call.body, ("extra_params", "lora")))

    def _with_first_adapters(self, call: Call, defaults: list[Body] | None) -> Call:
        """Return the request that goes on with the scales that its stream began with."""
        first = call.state.notes[_STREAM_NOTE].adapters
        if first is not None:
            if lora.scales_in(first) == lora.scales_in(defaults):
                return call
            named = {"lora": lora.as_field(first)}
            if DIALECTS[call.route].passes_on_fields:
                return call.with_body({**call.body, **named})
            if self._takes_extra_params():
                extra = {**(call.body.get("extra_params") or {}), **named}
                return call.with_body({**call.body, "extra_params": extra})
        raise cannot_resume(RuntimeError("it was interrupted after the LoRA scales had changed"))


class RouterModels(Layer):
    """Loads and unloads the models that clients had, after the router itself was restarted."""

    per_attempt = True

    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        # The latest change of each model.
        self._changes: dict[str, ApiChange] = {}
        # The models that were loaded in any way, the least recently used first.
        self._used: list[str] = []

    def keeps_changes_to(self, method: str, route: str) -> bool:
        return method == "POST" and route in (_LOAD, _UNLOAD)

    async def note_change(self, change: ApiChange) -> None:
        name = str(json_object(change.data).get("model"))
        # A client may load a model by one of its names and unload it by another.
        if entry := await router.entry_of(self.link, change.headers, name):
            name = str(entry["id"])
        self._changes[name] = change
        self._note_use(name, is_loaded=change.route == _LOAD)

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        instance = await instance_of(self.link, call)
        if instance.name is not None and instance.setup.context:
            self._note_use(instance.name, is_loaded=True)
        await onward(call, sink)

    def _note_use(self, name: str, *, is_loaded: bool) -> None:
        self._used = [other for other in self._used if other != name]
        if is_loaded:
            self._used.append(name)

    async def after_restart(self) -> None:
        for name, change in list(self._changes.items()):
            if change.route == _LOAD:
                if name in await self._not_pushed_out(change):
                    await router.load(self.link, change.headers, name)
                    record(self.fix_id, "repaired", "loaded a model again that a client had loaded")
            elif name not in self._used:
                entry = await router.entry_of(self.link, change.headers, name)
                if entry and router.is_loaded(entry):  # as its preset loads it on start-up
                    await router.unload(self.link, change.headers, name)

    async def _not_pushed_out(self, change: ApiChange) -> list[str]:
        """Return the used models that fit --models-max. The router had unloaded the others."""
        most = at(await self.link.look("/props", change.headers), ("max_instances",))
        return self._used[-most:] if most else self._used
