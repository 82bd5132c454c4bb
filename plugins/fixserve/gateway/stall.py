"""Kills a child that has work and makes no progress."""

import asyncio
import signal
import time

from fixserve.gateway.child import Child
from fixserve.gateway.exchange import Headers
from fixserve.gateway.link import Link

# An idle server that answers these probes stays far below this share of one core.
_BUSY = 0.05
# One step of a long prefill shows only as load. So does an endless loop, which must end too.
_PATIENCE_WHILE_BUSY = 10


class StallWatch:
    """`headers` are those of a recent request, for their API key."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._limit = link.settings.stall_seconds
        self.headers: Headers = []

    async def run(self) -> None:
        while True:
            child = await self._link.keeper.ready()
            await self._watch(child)
            if not child.ended.done():
                child.stalled = True
                child.send_signal(signal.SIGKILL)
                await asyncio.wait([child.ended])

    async def _watch(self, child: Child) -> None:
        """Returns when the child has ended or stalled."""
        interval = self._limit / 4
        quiet = idle = 0  # counted in rounds, so that a laptop's sleep does not count
        mark: object = None
        while idle < 4 and quiet < 4 * _PATIENCE_WHILE_BUSY:
            heard, cpu, since = self._link.heard, child.cpu_seconds(), time.monotonic()
            had_work = bool(child.working_on)
            await asyncio.wait([child.ended], timeout=interval / 2)
            before, silent = mark, False
            if child.working_on and heard == self._link.heard:
                try:
                    probe = self._link.backend.progress(self._link, self.headers)
                    mark = await asyncio.wait_for(probe, interval / 2)
                except asyncio.TimeoutError:
                    silent = True
            await asyncio.wait([child.ended], timeout=since + interval - time.monotonic())
            if child.ended.done():
                return
            if not (had_work and child.working_on) or heard != self._link.heard or mark != before:
                quiet = idle = 0
                continue
            busy = child.cpu_seconds() - cpu > _BUSY * interval
            idle = 0 if busy else idle + 1
            quiet = 0 if busy and mark is None and not silent else quiet + 1
