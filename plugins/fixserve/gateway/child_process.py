"""One run of the server's process. Neither it nor its own children outlive the gateway."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

import psutil

from fixserve.errors import FixserveError
from fixserve.gateway.private_folder import is_own
from fixserve.gateway.state import State
from fixserve.private_socket import FILE_NAME, MARK_SUFFIX
from fixserve.progress import ProgressReader

# This leads the child's process group, and ends it when the gateway's end of the pipe closes.
# That happens even on SIGKILL, and needs nothing that only Linux has. A gateway that lives on sends
# a line first, and so keeps its folder.
_WATCHDOG = """
trap '' HUP INT TERM
read _ || [ -z "$1" ] || /bin/rm -rf -- "$1"
kill -s KILL 0
"""
_CONNECT_SECONDS = 0.05
# This stands in `working_on` for a small question, which must be answered but is never to blame.
QUESTION = -1
_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@contextmanager
def private_port() -> Iterator[int]:
    """Hold a port that no other program is given while the child starts.

    The child can still bind it, on loopback and with SO_REUSEADDR as all servers do.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield int(holder.getsockname()[1])


async def accepts_connections(host: str, port: int) -> bool:
    """Return whether something listens on this loopback port now.

    Linux refuses a connection to a port that is only bound, but macOS leaves it unanswered.
    """
    connecting = asyncio.open_connection(host, port)
    try:
        _, writer = await asyncio.wait_for(connecting, _CONNECT_SECONDS)
    except (OSError, asyncio.TimeoutError):
        return False
    writer.close()
    return True


def _kills_for_memory() -> str:
    """Return Linux's count of processes that it killed for lack of memory."""
    with suppress(OSError):
        return "".join(re.findall(r"oom_kill [0-9]+", Path("/proc/vmstat").read_text()))
    return ""


def _prepare(group: int) -> None:
    os.setpgid(0, group)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it writes to the terminal from the background


class Ended(Protocol):
    """Describes a process that has died: a `ChildProcess`, or one that it has started."""

    last_worked_on: frozenset[int]
    ever_worked_on: set[int]
    stalled: bool

    @property
    def killed_from_outside(self) -> bool: ...
    def cause_of_death(self) -> str: ...


class ChildProcess:
    """A server's process. `ended` gets its status, and `working_on` numbers its requests.

    One that `is_private` listens on the socket in `folder`, and not on `port`. `fixes_on` are the
    fixes with layers whose wraps it has applied. `ready_at` is on the monotonic clock. Its `state`
    ends with it.
    """

    def __init__(
        self, command: list[str], variables: dict[str, str], port: int, folder: Path | None = None
    ) -> None:
        self.port = port
        self.folder = folder
        self.started_at = time.time()
        self.ready_at = time.monotonic()
        self.listens = False
        self.is_private = False
        self.working_on: set[int] = set()
        self.last_worked_on: frozenset[int] = frozenset()
        self.ever_worked_on: set[int] = set()
        self.state = State()
        self.fixes_on: set[str] = set()
        self.served = False
        self.stalled = False
        self.cannot_compute = False
        self.is_replaced = False
        self.is_put_to_sleep = False
        self.out_of_memory = False
        self._restart_purpose = ""
        self.progress = ProgressReader(folder) if folder else None
        if folder is not None:
            for path in (folder / FILE_NAME, *folder.glob(f"*{MARK_SUFFIX}")):
                path.unlink(missing_ok=True)
        self._watchdog = subprocess.Popen(
            ("/bin/sh", "-c", _WATCHDOG, "fixserve-watchdog", folder or ""),
            stdin=subprocess.PIPE,
            preexec_fn=partial(_prepare, 0),
        )
        try:
            self._popen = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                preexec_fn=partial(_prepare, self._watchdog.pid),
            )
        except OSError as error:
            self._watchdog.communicate(b"\n")
            raise FixserveError(f"Cannot run {command[0]}: {error.strerror}.") from None
        self.pid = self._popen.pid
        self.ended = asyncio.ensure_future(self._wait())

    async def _wait(self) -> int:
        before = _kills_for_memory()
        status = await asyncio.to_thread(self._popen.wait)
        self.out_of_memory = status == -signal.SIGKILL and _kills_for_memory() != before
        self.last_worked_on = frozenset(self.working_on - {QUESTION})
        self._watchdog.communicate(b"\n")
        return status

    def read_folder(self) -> None:
        """Note what the starting child has put in its folder, which may be swept later."""
        if self.folder is not None:
            self.is_private |= is_own(self.folder / FILE_NAME)
            self.fixes_on.update(mark.stem for mark in self.folder.glob(f"*{MARK_SUFFIX}"))

    @property
    def has_lost_socket(self) -> bool:
        return self.is_private and self.folder is not None and not is_own(self.folder / FILE_NAME)

    def note_work(self, number: int) -> None:
        """Note a request. Two are enough to tell that none had this process to itself."""
        if len(self.ever_worked_on) < 2:
            self.ever_worked_on.add(number)

    def is_suspended(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def send_signal(self, number: int) -> None:
        self._popen.send_signal(number)

    def kill_for_a_restart(self, purpose: str) -> None:
        """End it, so that the next one starts with other flags. `purpose` begins with "to"."""
        self._restart_purpose = purpose
        self.send_signal(signal.SIGKILL)

    def cpu_seconds(self) -> float:
        total = 0.0
        with suppress(psutil.Error):
            own = psutil.Process(self.pid)
            for process in (own, *own.children(recursive=True)):
                total += sum(process.cpu_times()[:2])
        return total

    @property
    def killed_from_outside(self) -> bool:
        """Return whether a person or another program has ended it, as far as can be told."""
        status = self.ended.result()
        own_fault = self.stalled or self.cannot_compute or self.out_of_memory
        was_told = self.is_replaced or status == 0 or -status in _SENT_FROM_OUTSIDE
        return was_told and not own_fault

    @property
    def may_be_killed_for_memory(self) -> bool:
        """Return whether it got a plain SIGKILL, as macOS, earlyoom and systemd-oomd send."""
        was_killed = self.ended.result() == -signal.SIGKILL
        is_our_doing = self.is_replaced or bool(self._restart_purpose)
        return was_killed and self.killed_from_outside and not is_our_doing

    def cause_of_death(self) -> str:
        if self._restart_purpose:
            return f"fixserve ended the server {self._restart_purpose}"
        if self.out_of_memory:
            return "the system killed the server for lack of memory"
        if self.is_replaced:
            return "the server's socket was removed from the temporary folder"
        if self.stalled:
            return "the server stopped making progress"
        if self.cannot_compute:
            return "the server could no longer compute"
        if (status := self.ended.result()) < 0:
            return f"the server was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"the server exited with status {status}"
