"""Kills a child whose model is known to be in one step for too long."""

import asyncio
import signal
import time

from fixserve.gateway.backend import Backend
from fixserve.gateway.call import Headers
from fixserve.gateway.child import Child
from fixserve.gateway.child_client import ChildClient

# An idle server that answers these probes stays far below this share of one core.
_BUSY = 0.05
# Load earns a step more time, since on a CPU it can take minutes. An endless loop must end too.
_PATIENCE_WHILE_BUSY = 10
_ROUNDS = 4
_SUSPENDED = "suspended"


class StallWatch:
    """A watchdog. It asks with a recent request's `headers`, and `patience` scales its limit."""

    def __init__(self, link: ChildClient, backend: Backend) -> None:
        self._backend = backend
        self._link = link
        self._limit = link.settings.stall_seconds
        self.headers: Headers = []
        self.patience = 1

    async def run(self) -> None:
        while True:
            child = await self._link.supervisor.ready()
            await self._watch(child)
            if not child.ended.done():
                child.stalled = True
                child.send_signal(signal.SIGKILL)
                await asyncio.wait([child.ended])

    async def _watch(self, child: Child) -> None:
        """Returns when the child has ended or stalled."""
        interval = self._limit / _ROUNDS
        stuck = idle = 0  # counted in rounds, so that a laptop's sleep does not count
        mark: object = None
        while max(idle, stuck / _PATIENCE_WHILE_BUSY) < _ROUNDS * self.patience:
            heard, cpu, since = self._link.heard, child.cpu_seconds(), time.monotonic()
            await asyncio.wait([child.ended], timeout=interval / 2)
            before, is_quiet = mark, child.working_on and heard == self._link.heard
            mark = await self._progress(child, interval / 2) if is_quiet else None
            await asyncio.wait([child.ended], timeout=since + interval - time.monotonic())
            if child.ended.done():
                return
            if mark is None or mark != before or heard != self._link.heard:
                stuck = idle = 0
            else:
                stuck += 1
                idle = 0 if child.cpu_seconds() - cpu > _BUSY * interval else idle + 1

    async def _progress(self, child: Child, seconds: float) -> object:
        if child.is_suspended():
            return _SUSPENDED
        try:
            probe = self._backend.progress(self._link, self.headers)
            return await asyncio.wait_for(probe, seconds)
        except asyncio.TimeoutError:
            return None
