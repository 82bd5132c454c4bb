"""Finds a child that stays up but can no longer compute, as after a GPU's error, and ends it."""

import asyncio
import signal
import time
from contextlib import suppress

from fixserve.gateway.backend import Backend
from fixserve.gateway.call import Call
from fixserve.gateway.child import Child
from fixserve.gateway.child_client import ChildClient, ChildDiedError
from fixserve.records import record

# A server that cannot compute fails at once. One that takes longer is working on something.
_PROBE_SECONDS = 5
_SECONDS_BETWEEN_VAIN_RESTARTS = 60
_ERROR_BYTES = 4096


class ComputeCheck:
    def __init__(self, link: ChildClient, backend: Backend, fix_id: str) -> None:
        self._backend = backend
        self._link = link
        self._fix_id = fix_id
        self._is_cure_untried = False
        self._no_restart_before = 0.0
        self._lock = asyncio.Lock()

    async def after_error(self, call: Call, error: bytes) -> None:
        """Raises ChildDiedError in place of an error that only a restart can cure."""
        link, sign = self._link, self._backend.compute_error
        if sign is None or not sign.search(error[:_ERROR_BYTES]):
            return
        child = call.state.child
        assert child is not None
        child.working_on.add(call.state.number)
        try:
            if not child.ended.done() and await self._needs_restart(call, child):
                child.is_sick = self._is_cure_untried = True
                child.send_signal(signal.SIGKILL)
                await asyncio.wait([child.ended])
        finally:
            child.working_on.discard(call.state.number)
        if child.ended.done() and not link.supervisor.stopping.is_set():
            raise ChildDiedError(child)

    async def before_attempt(self, call: Call) -> None:
        """If a new child fails the probe too, the model or the machine is at fault."""
        if not self._is_cure_untried:
            return
        async with self._lock:
            await self._link.supervisor.ready()
            if self._is_cure_untried and await self._fails_the_probe(call):
                record(self._fix_id, "warned", "the server cannot compute even after a restart")
                self._no_restart_before = time.monotonic() + _SECONDS_BETWEEN_VAIN_RESTARTS
            self._is_cure_untried = False

    async def _needs_restart(self, call: Call, child: Child) -> bool:
        may_help = time.monotonic() >= self._no_restart_before
        return child.is_sick or (may_help and await self._fails_the_probe(call))

    async def _fails_the_probe(self, call: Call) -> bool:
        with suppress(asyncio.TimeoutError):
            probe = self._backend.cannot_compute(self._link, call)
            return await asyncio.wait_for(probe, _PROBE_SECONDS)
        return False
