"""Finds a child that stays up but can no longer compute, as after a GPU's error, and ends it."""

import asyncio
import signal
import time
from contextlib import suppress

from fixserve.gateway.backend import Backend
from fixserve.gateway.child_client import ChildClient, ChildDiedError
from fixserve.gateway.child_process import ChildProcess
from fixserve.gateway.request import GatewayRequest
from fixserve.records import record

# A server that cannot compute fails at once. One that takes longer is working on something.
_PROBE_SECONDS = 5
_SECONDS_BETWEEN_VAIN_RESTARTS = 60
_ERROR_BYTES = 4096


class ComputeCheck:
    """Tries the server on a tiny request whenever it fails in the model."""

    def __init__(self, child: ChildClient, backend: Backend, fix_id: str) -> None:
        self._backend = backend
        self._child = child
        self._fix_id = fix_id
        self._is_restart_untested = False
        self._no_restart_before = 0.0
        self._lock = asyncio.Lock()

    async def after_error(self, request: GatewayRequest, error: bytes) -> None:
        """Raise ChildDiedError in place of an error that only a restart can cure."""
        sign = self._backend.compute_error
        if sign is None or not sign.search(error[:_ERROR_BYTES]):
            return
        assert request.state.model is not None
        process = request.state.model.process
        process.working_on.add(request.state.number)
        try:
            if not process.ended.done() and await self._needs_restart(request, process):
                process.cannot_compute = True
                self._is_restart_untested = True
                process.send_signal(signal.SIGKILL)
                await asyncio.wait([process.ended])
        finally:
            process.working_on.discard(request.state.number)
        if process.ended.done() and not self._child.supervisor.stopping.is_set():
            raise ChildDiedError(process)

    async def before_attempt(self, request: GatewayRequest) -> None:
        """Test a restart. If the new child fails too, the model or the machine is at fault."""
        if not self._is_restart_untested:
            return
        async with self._lock:
            await self._child.supervisor.ready()
            if self._is_restart_untested and await self._fails_the_probe(request):
                record(self._fix_id, "warned", "the server cannot compute even after a restart")
                self._no_restart_before = time.monotonic() + _SECONDS_BETWEEN_VAIN_RESTARTS
            self._is_restart_untested = False

    async def _needs_restart(self, request: GatewayRequest, process: ChildProcess) -> bool:
        may_help = time.monotonic() >= self._no_restart_before
        return process.cannot_compute or (may_help and await self._fails_the_probe(request))

    async def _fails_the_probe(self, request: GatewayRequest) -> bool:
        with suppress(asyncio.TimeoutError):
            probe = self._backend.cannot_compute(self._child, request)
            return await asyncio.wait_for(probe, _PROBE_SECONDS)
        return False
