"""Has the server read a new prompt turn by turn. It keeps a checkpoint near each end."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import cast
from weakref import WeakKeyDictionary

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import AttemptInterruptedError, CallNext
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.instance import Instance, chosen_instance
from fixserve_patches.llama_server.backend import LlamaServer
from fixserve_patches.llama_server.fixes.checkpoint_rescue.budget import Budget, CheckpointSize
from fixserve_patches.llama_server.fixes.checkpoint_rescue.priming import Primer


class CheckpointRescue(Layer):
    """Gives each model that needs checkpoints a `Primer`, within the budget for their bytes."""

    place = Place.ATTEMPT

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        # The one that was used last comes last.
        self._primers: WeakKeyDictionary[Instance, Primer] = WeakKeyDictionary()
        self._budget = Budget(cast(LlamaServer, self.backend), child.settings.checkpoint_bytes)
        self._budget.bound_at_start()

    def applies_to_model(self, model: Instance) -> bool:
        return model.setup.checkpoints > 0

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.route in DIALECTS

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        primer = await self._primer_of(chosen_instance(request))
        try:
            async with aclosing(primer.relay(request, call_next)) as reply:
                async for chunk in reply:
                    yield chunk
        finally:
            self._report_bytes()

    async def _primer_of(self, instance: Instance) -> Primer:
        if instance not in self._primers:
            size = await asyncio.to_thread(self._budget.size_of, instance)
            await self._bound_a_new_model(instance, size)
            capacity = self._budget.for_one_prompt(instance, size)
            primer = Primer(self.child, self.fix_id, instance.setup, capacity, size.each)
            self._primers.setdefault(instance, primer)
        self._primers[instance] = self._primers.pop(instance)
        return self._primers[instance]

    async def _bound_a_new_model(self, instance: Instance, size: CheckpointSize) -> None:
        """Restart a model whose file was not there at the start, if it has too many checkpoints.

        That happens after a first download. Nothing has run on it yet.
        """
        if instance.setup.checkpoints <= self._budget.allowed(size):
            return
        if instance.setup.is_router or self.child.supervisor.fix_id is None:
            return
        if not instance.process.ended.done():
            count = self._budget.bound([size])
            record(
                self.fix_id, "restarted", f"restarting the server with {count} checkpoints a slot"
            )
            instance.process.kill_for_a_restart("to bound its checkpoints")
        await asyncio.shield(instance.process.ended)
        raise AttemptInterruptedError("the server was restarted", counts=False)

    def _report_bytes(self) -> None:
        running = [
            primer
            for instance, primer in self._primers.items()
            if not instance.process.ended.done()
        ]
        del running[: -self._budget.loaded_models]  # a router has unloaded those
        held = sum(primer.held_bytes for primer in running)
        self._budget.report(held=held, most=sum(primer.most_bytes for primer in running))
