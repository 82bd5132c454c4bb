"""The order of the steps that a request takes, from the client to the child:

    layers before admission > admission > layers of the edge
    > hooks > layers for the request, and after it > retries > layers before an attempt
    > layers for the attempt, and for its sending > sending

All after the edge are chosen for each loaded model.
"""

import inspect
import pkgutil
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial

from fixserve.fix import Fix, Server
from fixserve.gateway.backend import Backend, Layer, Place
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.child_process import ChildProcess
from fixserve.gateway.hooks import Hooks
from fixserve.gateway.model import LoadedModel
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.retrying import Retries, RetryPlan
from fixserve.gateway.sending import Sending
from fixserve.gateway.steps import CallNext, Reply, Step
from fixserve.host.selection import Decision
from fixserve.protocol.chunk import Chunk
from fixserve.serving.pipeline import Pipeline


def layers_of(fix: Fix) -> list[type[Layer]]:
    """Return the classes that a fix names as its layers."""
    return [pkgutil.resolve_name(name) for name in fix.layers]


def with_layers_checked(decision: Decision) -> Decision:
    """Return the decision for a fix, which is skipped if one of its layers cannot run."""
    if not decision.active:
        return decision
    try:
        kinds = layers_of(decision.fix)
    except Exception as error:
        why = f"its layer cannot be imported: {type(error).__name__}: {error}"
        return Decision(decision.fix, "skipped", why)
    for kind in kinds:
        if not inspect.isasyncgenfunction(getattr(kind, "relay", None)):
            why = f"{kind.__name__}.relay(request, call_next) must yield the chunks of the reply"
            return Decision(decision.fix, "skipped", why)
    return decision


def restarting_fix(fixes: Sequence[Fix]) -> str | None:
    """Return the id of the fix that has a dead child started again, if one is on."""
    restarting = (fix for fix in fixes if any(kind.restarts_child for kind in layers_of(fix)))
    return next((fix.id for fix in restarting), None)


@dataclass(frozen=True)
class _ModelSteps:
    """The steps that can apply to one loaded model."""

    of_request: Sequence[Step]
    of_attempt: Sequence[Step]


class Chain:
    """The parts of these fixes that run in the gateway, each around the next."""

    def __init__(
        self, server: Server, fixes: Sequence[Fix], child: ChildClient, backend: Backend
    ) -> None:
        self._child = child
        self._backend = backend
        self._fixes = fixes
        self._also_inside = {fix.id for fix in fixes if server.runs_inside(fix)}
        self._sending = Sending(child)
        self.layers = [kind(child, fix.id) for fix in fixes for kind in layers_of(fix)]
        self.layers += backend.own_layers(child)
        for layer in self.layers:
            backend.add_defaults(layer.variables)
            child.supervisor.before_stop.append(layer.last_work)
            child.supervisor.after_restart.append(layer.after_restart)
        self._adders = {route: layer for layer in self.layers for route in layer.added_routes}
        self.readers = {route: layer for layer in self.layers for route in layer.read_routes}
        self.before_admission = self._at(Place.BEFORE_ADMISSION)
        self._edge = self._at(Place.EDGE)
        # These send a request on as it is, but for trying again.
        self.without_fixes = (Retries(RetryPlan), self._sending)
        intervals = [layer.keep_alive_seconds for layer in self.layers if layer.keep_alive_seconds]
        self.keep_alive_seconds = min(intervals, default=None)

    def may_add(self, route: str) -> bool:
        """Return whether a layer would serve this route. Unlike `adds`, it does not wait."""
        return route in self._adders

    async def adds(self, route: str) -> bool:
        """Return whether a layer serves this route."""
        return route in self._adders and await self._is_on(self._adders[route])

    async def after_admission(self) -> list[Step]:
        """Return the steps for a request that the server has admitted."""
        edge = [layer for layer in self._edge if await self._is_on(layer)]
        return [*edge, ModelChoice(self, is_attempt=False)]

    async def steps_for(self, request: GatewayRequest, *, is_attempt: bool) -> Sequence[Step]:
        """Find the model that serves a request now, and return the steps that it needs."""
        model = await self._backend.model_for(self._child, request)
        request.state.model = model
        steps = model.state.get(_ModelSteps, partial(self._build, model))
        return steps.of_attempt if is_attempt else steps.of_request

    def _build(self, model: LoadedModel) -> _ModelSteps:
        def at(place: Place) -> list[Layer]:
            on = (layer for layer in self._at(place) if self._is_on_in(model.process, layer.fix_id))
            return [layer for layer in on if layer.applies_to_model(model)]

        fixes = [fix for fix in self._fixes if self._is_on_in(model.process, fix.id)]
        pipeline = Pipeline(fixes, self._child.settings.penalty_window)
        of_request = [
            Hooks(pipeline, self._backend.facts(model)),
            *at(Place.REQUEST),
            *at(Place.AFTER_REQUEST),
            Retries(partial(self._backend.retry_plan, self._child)),
            *at(Place.BEFORE_ATTEMPT),
            ModelChoice(self, is_attempt=True),
        ]
        return _ModelSteps(of_request, [*at(Place.ATTEMPT), *at(Place.SENDING), self._sending])

    def _at(self, place: Place) -> list[Layer]:
        """Return the layers at a place that have a step of their own."""
        own = (layer for layer in self.layers if type(layer).relay is not Step.relay)
        return [layer for layer in own if layer.place is place]

    async def _is_on(self, layer: Layer) -> bool:
        if layer.fix_id not in self._also_inside:
            return True
        return self._is_on_in(await self._child.supervisor.ready(), layer.fix_id)

    def _is_on_in(self, process: ChildProcess, fix_id: str) -> bool:
        """Return False if the child has skipped a fix's wraps, since it applies whole or not."""
        is_told = fix_id in self._also_inside and process.folder is not None
        return not is_told or fix_id in process.fixes_on


class ModelChoice(Step):
    """Goes on with the steps of the model that serves the request now.

    That is asked again for each attempt, since the server may have been restarted.
    """

    def __init__(self, chain: Chain, *, is_attempt: bool) -> None:
        self._chain = chain
        self._is_attempt = is_attempt

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        steps = await self._chain.steps_for(request, is_attempt=self._is_attempt)
        request.state.is_in_attempt = self._is_attempt
        try:
            async with Reply(steps, request) as reply:
                async for chunk in reply:
                    yield chunk
        finally:
            request.state.is_in_attempt = False
