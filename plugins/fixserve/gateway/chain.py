"""The way of a request that computes: hooks, layers, attempts, and the child."""

import pkgutil
from collections.abc import Sequence
from functools import partial

from fixserve.fix import Fix, Server
from fixserve.gateway.backend import Backend, Layer
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.call import Call, Head, Relay, Sink
from fixserve.gateway.child_client import ChildClient
from fixserve.serving.pipeline import Exchange, Pipeline


def layers_of(fix: Fix) -> list[type[Layer]]:
    return [pkgutil.resolve_name(name) for name in fix.layers]


def restarting_fix(fixes: Sequence[Fix]) -> str | None:
    return next((f.id for f in fixes if any(k.restarts_child for k in layers_of(f))), None)


class Chain:
    """The parts of these fixes that run in the gateway, each around the next."""

    def __init__(
        self, server: Server, fixes: Sequence[Fix], link: ChildClient, backend: Backend
    ) -> None:
        self._link = link
        self._backend = backend
        self._fixes, self._pipeline = fixes, Pipeline(fixes, link.settings.penalty_window)
        self._also_inside = {fix.id for fix in fixes if server.runs_inside(fix)}
        layers = [kind(link, fix.id) for fix in fixes for kind in layers_of(fix)]
        layers += backend.own_layers(link)
        self.layers = layers
        for layer in layers:
            backend.add_defaults(layer.variables)
            link.supervisor.before_stop.append(layer.last_work)
            link.supervisor.after_restart.append(layer.after_restart)
        self._adders = {route: layer for layer in layers for route in layer.added_routes}
        self.readers = {route: layer for layer in layers for route in layer.read_routes}
        self._attempt = self._around(link.send, [layer for layer in layers if layer.per_attempt])
        self._before_admission = [layer for layer in layers if layer.before_admission]
        per_request = [one for one in layers if not (one.per_attempt or one.before_admission)]
        self._onward = self._around(self._retry, per_request)

    def may_add(self, route: str) -> bool:
        """Whether a layer would serve this route. Unlike `adds`, it does not ask the server."""
        return route in self._adders

    def around_admission(self, onward: Relay) -> Relay:
        """Returns `onward` inside the layers that run before the server has admitted a request."""
        for layer in reversed(self._before_admission):
            onward = partial(layer.relay, onward=onward)
        return onward

    async def adds(self, route: str) -> bool:
        """Whether a layer serves this route because the server does not."""
        if (layer := self._adders.get(route)) is None:
            return False
        is_off = layer.fix_id in self._also_inside and await self._is_off(layer.fix_id)
        return not (is_off or await self._backend.has_route(self._link, route))

    async def relay(self, call: Call, sink: Sink) -> None:
        pipeline = self._pipeline
        if off := [fix_id for fix_id in self._also_inside if await self._is_off(fix_id)]:
            fixes = [fix for fix in self._fixes if fix.id not in off]
            pipeline = Pipeline(fixes, pipeline.penalty_window)
        exchange = Exchange(pipeline, call.request)
        if pipeline.request_hooks and call.data:
            exchange.check(await self._backend.facts(self._link, call))
            if (checked := exchange.request.body) != call.body:
                call = call.with_body(checked)
        if not exchange.wants_reply():
            await self._onward(call, sink)
            return
        await self._onward(call, edited := _Edited(sink, call, exchange))
        await edited.finish()

    async def _retry(self, call: Call, sink: Sink) -> None:
        await self._backend.delivery(self._link, call, sink).run(self._attempt)

    def _around(self, onward: Relay, layers: Sequence[Layer]) -> Relay:
        for layer in reversed(layers):
            may_be_off = layer.fix_id in self._also_inside
            relay = partial(self._if_on, layer) if may_be_off else layer.relay
            onward = partial(relay, onward=onward)
        return onward

    async def _if_on(self, layer: Layer, call: Call, sink: Sink, onward: Relay) -> None:
        is_off = await self._is_off(layer.fix_id)
        await (onward(call, sink) if is_off else layer.relay(call, sink, onward))

    async def _is_off(self, fix_id: str) -> bool:
        """A fix applies whole or not at all, and the child may have skipped its wraps."""
        child = await self._link.supervisor.ready()
        return child.folder is not None and fix_id not in child.fixes_on


class _Edited(Sink):
    """Passes a successful reply through the reply hooks."""

    def __init__(self, onward: Sink, call: Call, exchange: Exchange) -> None:
        super().__init__(onward)
        self._call = call
        self._exchange = exchange
        self._has_events = False

    async def whole(self, head: Head, data: bytes) -> None:
        if head.status == 200:
            chunk = self._call.chunk(data)
            data = b"".join(await off_loop(chunk.is_large, self._exchange.edit, [chunk]))
        await self.onward.whole(head, data)

    async def begin(self, head: Head) -> None:
        self._has_events = head.has_events
        await self.onward.begin(head)

    async def event(self, data: bytes) -> None:
        for edited in self._exchange.edit([data]) if self._has_events else [data]:
            await self.onward.event(edited)

    async def finish(self) -> None:
        for held in self._exchange.edit([], last=True) if self._has_events else ():
            await self.onward.event(held)
