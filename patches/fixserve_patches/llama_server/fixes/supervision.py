"""In router mode, a model that dies or hangs counts as a death of the server for its requests."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import AsyncIterator

from fixserve import ApiError, Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.child_client import ChildClient, ChildDiedError
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import AttemptInterruptedError, CallNext
from fixserve.protocol import sse
from fixserve.protocol.paths import at
from fixserve_patches.llama_server.adapter import router
from fixserve_patches.llama_server.adapter.instance import (
    Instance,
    chosen_instance,
    forget_instance,
)
from fixserve_patches.llama_server.adapter.model_process import ModelProcess
from fixserve_patches.llama_server.adapter.version import is_numbered

# The router's words when it has lost the process, after whatever had come of the reply.
_LOST = re.compile(rb'proxy error: [^"\n]*\Z')
_LOST_BYTES = 120
_MOST_WAIT_SECONDS = 600
_PAUSE_SECONDS = 0.02


def _tells_of_a_loss(chunk: Chunk) -> bool:
    """Return whether the router has ended a reply because it lost the model's process."""
    may_be_last = chunk.is_whole or not chunk.endswith(b"\n")
    return may_be_last and bool(_LOST.search(chunk[-_LOST_BYTES:]))


class RouterSupervision(Layer):
    """Watches the process of each of a router's models, and has a lost one loaded again."""

    place = Place.ATTEMPT

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._attempts: Counter[str] = Counter()
        self._recoveries: dict[str, asyncio.Future[str]] = {}

    def applies_to_model(self, model: Instance) -> bool:
        return model.name is not None

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        instance = chosen_instance(request)
        name = str(instance.name)
        recovery = self._recoveries.get(name)
        if recovery and not recovery.done():
            await asyncio.wait([recovery])
            forget_instance(request)
            raise AttemptInterruptedError("the model was loaded again", counts=False)
        run = self._run_of(instance)
        run.begin(request)
        self._attempts[name] += 1
        try:
            async with call_next(request) as reply:
                async for chunk in reply:
                    if _tells_of_a_loss(chunk):
                        break
                    if sse.has_data(chunk):  # a hung model may go on sending pings
                        run.heard += 1
                    yield chunk
                else:
                    return
            if run.ending is None:
                run.last_worked_on = frozenset(run.working_on)
                run.ending = asyncio.ensure_future(self._find_cause(request, instance, name))
                self._recoveries[name] = run.ending
        finally:
            run.end(request)
            self._attempts[name] -= 1
        forget_instance(request)
        raise await self._error_for(name, run, await asyncio.shield(run.ending))

    def _run_of(self, instance: Instance) -> ModelProcess:
        return instance.state.get(ModelProcess, lambda: ModelProcess(self.child, instance))

    async def _error_for(self, name: str, run: ModelProcess, cause: str) -> Exception:
        """Return what ends an attempt whose reply the router has lost, once it may end."""
        if cause == "alive":
            run.ending = None
            return ApiError("The router lost its model's reply.", status=502, code="bad_gateway")
        if cause == "unloaded":
            if not self._serves_others(name):
                message = "The model was unloaded during this reply. Send the request again."
                return ApiError(message, status=503, code="reply_interrupted")
            run.killed_from_outside = True
        # It may have made room for another model, which loading it at once would end in turn.
        deadline = time.monotonic() + _MOST_WAIT_SECONDS
        while run.killed_from_outside and self._serves_others(name) and time.monotonic() < deadline:
            await asyncio.sleep(_PAUSE_SECONDS)
        return ChildDiedError(run)

    def _serves_others(self, name: str) -> bool:
        return any(count for other, count in self._attempts.items() if other != name)

    async def _find_cause(self, request: GatewayRequest, instance: Instance, name: str) -> str:
        """Return "alive", "unloaded" or "died". A model that has died is loaded again."""
        child = self.child
        headers = request.headers
        is_unnoticed = await router.is_listed(child, headers, name, instance.arguments)
        if is_unnoticed:
            if await instance.look(child, "/props", headers):
                return "alive"
            await router.unload(child, headers, name)  # builds up to 9222 may never notice
        entry = await router.entry_of(child, headers, name)
        if entry and not router.is_loaded(entry) and not at(entry, ("status", "failed")):
            return "unloaded"
        if self._serves_others(name) and await router.is_full(child, headers):
            self._run_of(instance).killed_from_outside = True
            return "died"
        record(self.fix_id, "restarted", "loading a model again, whose process has ended")
        if is_unnoticed and is_numbered(self.backend.version):
            # The order to stop may still stand, and would end the next process once it serves.
            await child.look("/models/load", headers, {"model": name})
            await router.unload(child, headers, name)
        await router.load(child, headers, name)
        return "died"
