"""Starts the child, knows when it is ready, and starts it again."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fixserve.events import record
from fixserve.gateway.backend import Backend
from fixserve.gateway.child import Child, private_port

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10.0
_MAX_FAILED_STARTS = 12
_STABLE_SECONDS = 10.0
_GRACE_SECONDS = 10.0


class Keeper:
    """Restarts the child only once `supervisor` holds the id of the fix that asks for that."""

    def __init__(self, backend: Backend, answers: Callable[[Child], Awaitable[bool]]) -> None:
        self._backend = backend
        self._answers = answers
        self._up = asyncio.Event()
        self._stopping = asyncio.Event()
        self.child: Child | None = None
        self.supervisor: str | None = None
        self.restarts = 0

    @property
    def is_ready(self) -> bool:
        return self._up.is_set() and self.child is not None and not self.child.ended.done()

    async def ready(self) -> Child:
        while not self.is_ready:
            self._up.clear()
            await self._up.wait()
        assert self.child is not None
        return self.child

    def stop(self, number: int) -> None:
        """Hand a signal to the child. A second one, or its dawdling, kills it."""
        if self.child is not None:
            self.child.send_signal(signal.SIGKILL if self._stopping.is_set() else number)
            loop = asyncio.get_running_loop()
            loop.call_later(_GRACE_SECONDS, self.child.send_signal, signal.SIGKILL)
        self._stopping.set()

    async def run(self) -> int:
        """Returns the exit status of the last child."""
        failed_starts, pause = 0, 0.0
        while True:
            with private_port() as port:
                self.child = child = Child(*self._backend.command(port), port)
                started = await self._start(child)
            since = time.monotonic()
            status = await child.ended
            self._up.clear()
            failed_starts = 0 if started else failed_starts + 1
            cannot_start = failed_starts >= (_MAX_FAILED_STARTS if self.restarts else 1)
            hopeless = cannot_start or not self._backend.restarts_after(status)
            if self._stopping.is_set() or hopeless or self.supervisor is None:
                return status
            if child.served or time.monotonic() - since > _STABLE_SECONDS:
                pause = 0.0
            record(self.supervisor, "retried", f"restart in {pause:g} s: {child.cause_of_death()}")
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), pause)
            if self._stopping.is_set():
                return status
            pause = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            self.restarts += 1

    async def _start(self, child: Child) -> bool:
        began = time.monotonic()
        while not child.ended.done():
            if await self._answers(child):
                self._up.set()
                return True
            await asyncio.sleep(min(0.01 + (time.monotonic() - began) / 50, 0.5))
        return False
