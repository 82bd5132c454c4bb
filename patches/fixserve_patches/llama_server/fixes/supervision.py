"""In router mode, a model that dies or hangs counts as a death of the server for its requests."""

import asyncio
import re
import time
from collections import Counter
from weakref import WeakKeyDictionary

from fixserve import ApiError, record
from fixserve.gateway.backend import Call, ChildClient, Head, Layer, Relay, Sink
from fixserve.gateway.child_client import ChildDiedError
from fixserve.protocol import sse
from fixserve.protocol.paths import at
from fixserve_patches.llama_server.adapter import router
from fixserve_patches.llama_server.adapter.instance import Instance, forget_instance, instance_of
from fixserve_patches.llama_server.adapter.model_process import ModelProcess
from fixserve_patches.llama_server.adapter.version import is_numbered

# The router's words when it has lost the process, after whatever had come of the reply.
_LOST = re.compile(rb'proxy error: [^"\n]*\Z')
_LOST_BYTES = 120
_MOST_WAIT_SECONDS = 600
_PAUSE_SECONDS = 0.02


class _LostError(Exception):
    pass


class _Watch(Sink):
    def __init__(self, onward: Sink, run: ModelProcess) -> None:
        super().__init__(onward)
        self._run = run

    async def whole(self, head: Head, data: bytes) -> None:
        if _LOST.search(data[-_LOST_BYTES:]):
            raise _LostError
        await self.onward.whole(head, data)

    async def event(self, data: bytes) -> None:
        if not data.endswith(b"\n") and _LOST.search(data[-_LOST_BYTES:]):
            raise _LostError
        self._run.heard += sse.has_data(data)  # a hung model may go on sending pings
        await self.onward.event(data)


class RouterSupervision(Layer):
    per_attempt = True

    def __init__(self, link: ChildClient, fix_id: str) -> None:
        super().__init__(link, fix_id)
        self._runs: WeakKeyDictionary[Instance, ModelProcess] = WeakKeyDictionary()
        self._attempts: Counter[str] = Counter()
        self._recoveries: dict[str, asyncio.Future[str]] = {}

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        instance = await instance_of(self.link, call)
        if (name := instance.name) is None:
            await onward(call, sink)
            return
        if (recovery := self._recoveries.get(name)) and not recovery.done():
            await asyncio.wait([recovery])
            forget_instance(call)
            instance = await instance_of(self.link, call)
        if instance not in self._runs:
            self._runs[instance] = ModelProcess(self.link, instance)
        run = self._runs[instance]
        run.begin(call)
        self._attempts[name] += 1
        try:
            await onward(call, _Watch(sink, run))
            return
        except _LostError:
            if run.ending is None:
                run.last_worked_on = frozenset(run.working_on)
                run.ending = asyncio.ensure_future(self._find_cause(call, instance, name))
                self._recoveries[name] = run.ending
        finally:
            run.end(call)
            self._attempts[name] -= 1
        forget_instance(call)
        await self._go_on(name, run, await asyncio.shield(run.ending))

    async def _go_on(self, name: str, run: ModelProcess, cause: str) -> None:
        if cause == "alive":
            run.ending = None
            raise ApiError("The router lost its model's reply.", status=502, code="bad_gateway")
        if cause == "unloaded":
            if not self._serves_others(name):
                message = "The model was unloaded during this reply. Send the request again."
                raise ApiError(message, status=503, code="reply_interrupted")
            run.killed_from_outside = True
        # It may have made room for another model, which loading it at once would end in turn.
        deadline = time.monotonic() + _MOST_WAIT_SECONDS * run.killed_from_outside
        while self._serves_others(name) and time.monotonic() < deadline:
            await asyncio.sleep(_PAUSE_SECONDS)
        raise ChildDiedError(run)

    def _serves_others(self, name: str) -> bool:
        return any(count for other, count in self._attempts.items() if other != name)

    async def _find_cause(self, call: Call, instance: Instance, name: str) -> str:
        """One of "alive", "unloaded" and "died"."""
        link, headers = self.link, call.headers
        if is_unnoticed := await router.is_listed(link, headers, name, instance.arguments):
            if await instance.look(link, "/props", headers):
                return "alive"
            await router.unload(link, headers, name)  # builds up to 9222 may never notice
        entry = await router.entry_of(link, headers, name)
        if entry and not router.is_loaded(entry) and not at(entry, ("status", "failed")):
            return "unloaded"
        if self._serves_others(name) and await router.is_full(link, headers):
            self._runs[instance].killed_from_outside = True
            return "died"
        record(self.fix_id, "retried", "loading a model again, whose process has ended")
        if is_unnoticed and is_numbered(self.backend.version):
            # The order to stop may still stand, and would end the next process once it serves.
            await link.look("/models/load", headers, {"model": name})
            await router.unload(link, headers, name)
        await router.load(link, headers, name)
        return "died"
