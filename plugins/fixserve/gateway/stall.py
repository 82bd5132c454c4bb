"""Kills a process whose model is known to be in one step for too long."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from fixserve.gateway.backend import Backend
from fixserve.gateway.child_client import ChildClient
from fixserve.protocol.chunk import Headers

# An idle server that answers these probes stays far below this share of one core.
_BUSY = 0.05
# Load earns a step more time, since on a CPU it can take minutes. An endless loop must end too.
_PATIENCE_WHILE_BUSY = 10
_ROUNDS = 4
_SUSPENDED = "suspended"


class Process(Protocol):
    """A process that runs a model: the child, or one that the child has started."""

    working_on: set[int]

    @property
    def ended(self) -> "asyncio.Future[Any]": ...
    def cpu_seconds(self) -> float: ...
    def is_suspended(self) -> bool: ...


class StallDetector:
    """Tells when one step has lasted `seconds`, times `patience`.

    `heard` gives a count of the pieces of streams that have come. `progress` gives a value that
    changes with each step of the model, or None if that cannot be told.
    """

    def __init__(
        self, seconds: float, heard: Callable[[], int], progress: Callable[[], Awaitable[object]]
    ) -> None:
        self._seconds = seconds
        self._heard = heard
        self._progress = progress
        self.patience = 1

    async def watch(self, process: Process) -> None:
        """Return when the process has ended or stalled."""
        interval = self._seconds / _ROUNDS
        # These count rounds, so that a laptop's sleep does not count.
        stuck = 0
        idle = 0
        mark: object = None
        while max(idle, stuck / _PATIENCE_WHILE_BUSY) < _ROUNDS * self.patience:
            heard = self._heard()
            cpu = process.cpu_seconds()
            since = time.monotonic()
            await asyncio.wait([process.ended], timeout=interval / 2)
            before = mark
            is_quiet = process.working_on and heard == self._heard()
            mark = await self._mark(process, interval / 2) if is_quiet else None
            await asyncio.wait([process.ended], timeout=since + interval - time.monotonic())
            if process.ended.done():
                return
            if mark is None or mark != before or heard != self._heard():
                stuck = 0
                idle = 0
            else:
                stuck += 1
                idle = 0 if process.cpu_seconds() - cpu > _BUSY * interval else idle + 1

    async def _mark(self, process: Process, seconds: float) -> object:
        if process.is_suspended():
            return _SUSPENDED
        try:
            return await asyncio.wait_for(self._progress(), seconds)
        except asyncio.TimeoutError:
            return None


class StallWatch(StallDetector):
    """The watchdog of each child in turn. It asks with a recent request's `headers`."""

    def __init__(self, child: ChildClient, backend: Backend) -> None:
        super().__init__(
            child.settings.stall_seconds,
            heard=lambda: child.heard,
            progress=lambda: backend.progress(child, self.headers),
        )
        self._child = child
        self.headers: Headers = []

    async def run(self) -> None:
        while True:
            process = await self._child.supervisor.ready()
            await self.watch(process)
            if not process.ended.done():
                process.stalled = True
                process.send_signal(signal.SIGKILL)
                await asyncio.wait([process.ended])
