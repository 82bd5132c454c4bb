"""Keeps a launched server running for exactly as long as an agent uses it.

Each user holds a shared lock on the server's log, and the system takes that away even from one that
is killed. Whoever gets the exclusive lock knows that no user is left, and ends the server.
"""

import fcntl
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import psutil

from fixserve_cli.launch import LOG_VARIABLE
from fixserve_cli.launch.running_servers import RunningServer

_CHECK_SECONDS = 1
# It may have to write its prompt caches first.
_STOPPING_SECONDS = 90


def _takes_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def holding(log: Path) -> Iterator[int]:
    """Count as a user of the server that is about to write this log."""
    with log.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield file.fileno()


def stop_if_last(descriptor: int, process: psutil.Process) -> None:
    """End a server unless it has another user, and wait until all its processes are gone."""
    if not _takes_lock(descriptor, fcntl.LOCK_EX):
        click.echo("The server stays on for another agent, and stops after the last.", err=True)
        return
    processes = [process]
    with suppress(psutil.Error, KeyboardInterrupt):
        processes += process.children(recursive=True)
        process.terminate()
        _wait_for(processes, _STOPPING_SECONDS)
    for each in processes:
        with suppress(psutil.Error):
            each.kill()
    _wait_for(processes, _CHECK_SECONDS)


def _wait_for(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def is_alive(process: psutil.Process) -> bool:
    """Return False for a process that has ended, even if its parent has yet to learn that."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextmanager
def using(server: RunningServer | None) -> Iterator[bool]:
    """Use a server that is running. Give False if it was being stopped, and has ended now."""
    if server is None or server.log is None or not server.log.exists():
        yield True
        return
    with holding(server.log) as descriptor:
        if not is_alive(server.process):
            yield False
            return
        try:
            yield True
        finally:
            stop_if_last(descriptor, server.process)


def end_after_the_last_user() -> None:
    """In a server that `launch` has started, see that it ends even if its users are killed."""
    log = os.environ.pop(LOG_VARIABLE, None)
    if log is None:
        return
    descriptor = os.open(log, os.O_RDONLY)

    def watch() -> None:
        while not _takes_lock(descriptor, fcntl.LOCK_EX):
            time.sleep(_CHECK_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="fixserve-users", daemon=True).start()
