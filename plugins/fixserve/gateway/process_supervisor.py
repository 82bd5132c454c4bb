"""Starts the child, knows when it is ready, and starts it again."""

import asyncio
import signal
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fixserve.errors import ApiError, FixserveError
from fixserve.gateway.child_process import ChildProcess, private_port
from fixserve.gateway.launcher import Launcher
from fixserve.gateway.private_folder import FolderUpkeep
from fixserve.records import log_failure, logger, record
from fixserve.upstream import Scoped

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10.0
_MAX_FAILED_STARTS = 12
_STABLE_SECONDS = 10.0
_LAST_WORK_SECONDS = 20.0
_UPKEEP_SECONDS = 1.0
# A child that has lost its socket may take this long to finish the replies that it has begun.
_DRAIN_SECONDS = 30.0
# Nobody waits for a child that goes to sleep, so it may take this long to write its caches.
_SAVING_SECONDS = 120.0
_REMEMBERED_RESTARTS = 20
_Probe = Callable[[ChildProcess], Awaitable[bool]]
# This is the child that a task prepares. It is ready for that task alone.
_preparing = Scoped[ChildProcess]()


class Restart(NamedTuple):
    """Says when a child ended and had to be started again, and why."""

    time: float
    cause: str


def shutting_down() -> ApiError:
    """Return the error for a request that no child will serve any more."""
    message = "The server is shutting down. Send the request again once it is back."
    return ApiError(message, status=503, code="server_unavailable")


async def _retire(process: ChildProcess) -> None:
    """Let a child that takes no more connections finish its replies, and then end it."""
    deadline = time.monotonic() + _DRAIN_SECONDS
    while process.working_on and not process.ended.done() and time.monotonic() < deadline:
        await asyncio.wait([process.ended], timeout=0.1)
    process.is_replaced = not process.ended.done()
    process.send_signal(signal.SIGTERM)
    await asyncio.wait([process.ended], timeout=_LAST_WORK_SECONDS)
    process.send_signal(signal.SIGKILL)


class ProcessSupervisor:
    """Runs the child. It restarts a dead one only once `fix_id` names the fix that asks for that.

    With a private `folder`, the child is asked to listen on a socket in it. A child whose socket
    has been removed is always replaced. To wake from `sleep` is no restart.
    """

    def __init__(self, backend: Launcher, answers: _Probe, folder: Path | None = None) -> None:
        self._backend = backend
        self._answers = answers
        self.folder = folder
        self._changed = asyncio.Event()
        self._is_up = False
        self.has_ended = False
        self.stopping = asyncio.Event()
        self.process: ChildProcess | None = None
        self.fix_id: str | None = None
        self.restarts = 0
        self.latest_restarts: deque[Restart] = deque(maxlen=_REMEMBERED_RESTARTS)
        self.sleeps = 0
        self._awake = asyncio.Event()
        self._awake.set()
        self.before_start: list[Callable[[], None]] = []
        self.before_stop: list[Callable[[], Awaitable[None] | None]] = []
        self.after_restart: list[Callable[[], Awaitable[None]]] = []

    @property
    def is_ready(self) -> bool:
        return self._is_up and self._is_reachable

    @property
    def is_asleep(self) -> bool:
        return not self._awake.is_set()

    @property
    def is_first_run(self) -> bool:
        return not (self.restarts or self.sleeps)

    @property
    def takes_reads(self) -> bool:
        """Return whether a GET may go on. A first child answers while it loads, as when bare."""
        listens = self.process is not None and self.process.listens
        return self.is_ready or (self.is_first_run and listens and self._is_reachable)

    @property
    def _is_reachable(self) -> bool:
        process = self.process
        return process is not None and not (process.ended.done() or process.has_lost_socket)

    async def ready(self, *, for_reads: bool = False) -> ChildProcess:
        """Wait for a child that takes requests, and return it."""
        if (process := _preparing.get()) is not None:
            return process
        while not (self.takes_reads if for_reads else self.is_ready):
            if self.has_ended:
                raise shutting_down()
            await self._changed.wait()
        assert self.process is not None
        return self.process

    def stop(self, number: int) -> None:
        """Hand a signal to the child, which takes the time that it would alone.

        A second Ctrl-C kills it.
        """
        is_first = not self.stopping.is_set()
        self.stopping.set()
        self._awake.set()
        process = self.process
        if process is None or (process.is_put_to_sleep and is_first):  # that one has had a signal
            return
        jobs = self.begin_last_work() if is_first and self.is_ready else []
        if jobs:
            self._finishing = asyncio.ensure_future(asyncio.wait(jobs, timeout=_LAST_WORK_SECONDS))
            self._finishing.add_done_callback(lambda _: process.send_signal(number))
        else:
            insists = not is_first and number == signal.SIGINT
            process.send_signal(signal.SIGKILL if insists else number)

    def begin_last_work(self) -> "list[asyncio.Future[None]]":
        """Start what has to be done with the child before it ends, such as saving its caches."""
        return [asyncio.ensure_future(job) for ask in self.before_stop if (job := ask())]

    async def sleep(self) -> None:
        """End the child, and start no other until `wake` is called."""
        process = await self.ready()
        self._awake.clear()
        self._is_up = False
        self.sleeps += 1
        process.is_put_to_sleep = True
        process.send_signal(signal.SIGTERM)
        await asyncio.wait([process.ended], timeout=_SAVING_SECONDS)
        process.send_signal(signal.SIGKILL)

    def wake(self) -> None:
        """Have a child started again, if the last one was put to sleep."""
        self._awake.set()

    async def run(self) -> int:
        """Keep a child running, and return the exit status of the last child."""
        try:
            return await self._keep_running()
        finally:
            self.has_ended = True
            self._announce()

    async def _keep_running(self) -> int:
        failed_starts = 0
        pause = 0.0
        upkeep = FolderUpkeep(self.folder) if self.folder else None
        while True:
            if upkeep:
                upkeep.restore()
            for prepare in self.before_start:
                prepare()
            with private_port() as port:
                command = self._backend.private_command(port, self.folder)
                process = ChildProcess(*command, port, self.folder)
                self.process = process
                started = await self._start(process)
            process.ready_at = time.monotonic()
            if upkeep:
                await self._watch_folder(process, upkeep)
            status = await process.ended
            self._is_up = False
            if process.is_put_to_sleep:
                await self._awake.wait()
                if self.stopping.is_set():
                    return 0
                continue
            ending = Restart(time.time(), process.cause_of_death())
            if process.is_replaced and not self.stopping.is_set():
                logger.warning("fixserve: restart: %s", ending.cause)
                self._count_restart(ending)
                continue
            failed_starts = 0 if started else failed_starts + 1
            cannot_start = failed_starts >= (1 if self.is_first_run else _MAX_FAILED_STARTS)
            hopeless = cannot_start or not self._backend.restarts_after(status)
            if cannot_start and status > 0 and (reason := self._backend.why_it_cannot_start()):
                logger.error("fixserve: %s", reason)
            if self.stopping.is_set() or hopeless or self.fix_id is None:
                return status
            if process.served or time.monotonic() - process.ready_at > _STABLE_SECONDS:
                pause = 0.0
            record(self.fix_id, "restarted", f"restart in {pause:g} s: {ending.cause}")
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), pause)
            if self.stopping.is_set():
                return status
            pause = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
            self._count_restart(ending)

    def _count_restart(self, restart: Restart) -> None:
        self.restarts += 1
        self.latest_restarts.append(restart)

    async def _watch_folder(self, process: ChildProcess, upkeep: FolderUpkeep) -> None:
        """Return once the child has ended, which it is made to if its socket is removed."""
        while not process.ended.done():
            # A server that is shutting down may remove its socket itself.
            is_ending = self.stopping.is_set() or process.is_put_to_sleep
            if process.has_lost_socket and not is_ending:
                await _retire(process)
                return
            with suppress(FixserveError):  # the next start needs it, and says what is wrong
                upkeep.restore()
            await asyncio.wait([process.ended], timeout=_UPKEEP_SECONDS)

    async def _start(self, process: ChildProcess) -> bool:
        began = time.monotonic()
        while not (process.ended.done() or process.has_lost_socket):
            answers = await self._answers(process)
            if answers and not self.is_first_run:
                await self._prepare(process)
            self._is_up = answers
            if process.listens or self._is_up:
                self._announce()
            if self._is_up:
                return True
            await asyncio.sleep(min(0.01 + (time.monotonic() - began) / 50, 0.5))
        return False

    async def _prepare(self, process: ChildProcess) -> None:
        with _preparing.set(process):
            for prepare in self.after_restart:
                try:
                    await prepare()
                except Exception as error:
                    log_failure("preparing a restarted server", error)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
