"""The process in which a router runs one model, and the watchdog that ends it if it hangs."""

import asyncio
from contextlib import suppress

import psutil

from fixserve import ApiError
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.stall import StallDetector
from fixserve.gateway.supervision import patience_for
from fixserve.protocol.chunk import Headers
from fixserve_patches.llama_server.adapter.instance import Instance
from fixserve_patches.llama_server.adapter.progress import SlotWatch


class ModelProcess:
    """One model's process, as supervision sees it. The router does not tell its last signal.

    `heard` counts the events of its streams. `ending` finds out why the router has lost it.
    """

    def __init__(self, child: ChildClient, instance: Instance) -> None:
        self.working_on: set[int] = set()
        self.ever_worked_on: set[int] = set()
        self.last_worked_on: frozenset[int] = frozenset()
        self.ending: asyncio.Future[str] | None = None
        self.ended = instance.process.ended
        self.stalled = False
        self.killed_from_outside = False
        self.heard = 0
        self._process = _find(instance)
        self._headers: Headers = []
        self._watching: asyncio.Future[None] | None = None
        slots = SlotWatch(instance.name)
        self._detector = StallDetector(
            child.settings.stall_seconds,
            heard=lambda: self.heard,
            progress=lambda: slots.progress(child, self._headers),
        )

    def begin(self, request: GatewayRequest) -> None:
        """Note an attempt at a request. The process is watched for as long as it has any."""
        self.working_on.add(request.state.number)
        if len(self.ever_worked_on) < 2:
            self.ever_worked_on.add(request.state.number)
        self._headers = request.headers
        self._detector.patience = patience_for(request)
        if self._watching is None and self._process is not None:
            self._watching = asyncio.ensure_future(self._kill_if_stalled(self._process))

    def end(self, request: GatewayRequest) -> None:
        """Note that an attempt is over."""
        self.working_on.discard(request.state.number)
        if self._watching is not None and not self.working_on:
            self._watching.cancel()
            self._watching = None

    def cause_of_death(self) -> str:
        """Return why it has ended, in words for an error message."""
        return "the model stopped making progress" if self.stalled else "the model's process ended"

    def cpu_seconds(self) -> float:
        """Return the processor time that it has used, or 0 if that cannot be read."""
        with suppress(psutil.Error):
            if self._process is not None:
                return float(sum(self._process.cpu_times()[:2]))
        return 0.0

    def is_suspended(self) -> bool:
        """Return whether a signal has stopped it."""
        with suppress(psutil.Error):
            if self._process is not None:
                return self._process.status() == psutil.STATUS_STOPPED
        return False

    async def _kill_if_stalled(self, process: psutil.Process) -> None:
        with suppress(ApiError, psutil.Error):  # the gateway is shutting down, or it has ended
            await self._detector.watch(self)
            if not self.ended.done():
                self.stalled = True
                process.kill()


def _find(instance: Instance) -> psutil.Process | None:
    """Return the router's own child with the arguments of this run, which name its port."""
    try:
        candidates = psutil.Process(instance.process.pid).children(recursive=True)
    except psutil.Error:
        return None
    for process in candidates:
        with suppress(psutil.Error):
            if instance.arguments and process.cmdline()[1:] == instance.arguments[1:]:
                return process
    return None
