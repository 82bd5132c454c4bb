"""How much memory a server holds, and how much it has computed."""

import sys
import time
from contextlib import suppress

import psutil

from fixserve_compat.harness.live import LiveServer


def megabytes(server: LiveServer) -> float:
    """Resident memory, with that of a gateway's child and of a router's models."""
    total = 0
    for process in family(server):
        with suppress(psutil.NoSuchProcess):  # such as a compiler that MLX has run
            total += process.memory_info().rss
    return total / 1e6


def cpu_seconds(server: LiveServer, *, with_children: bool = True) -> float:
    total = 0.0
    for process in family(server)[: None if with_children else 1]:
        with suppress(psutil.NoSuchProcess):
            total += _cpu_seconds(process)
    return total


def _cpu_seconds(process: psutil.Process) -> float:
    """Linux has a clock for each process, which is finer than its ticks of 10 ms."""
    if sys.platform == "linux":
        with suppress(OSError):
            return time.clock_gettime(~process.pid << 3 | 2)
    return float(sum(process.cpu_times()[:2]))


def family(server: LiveServer) -> list[psutil.Process]:
    """Return the server's process, followed by all that it has started."""
    assert server.process is not None
    own = psutil.Process(server.process.pid)
    return [own, *own.children(recursive=True)]
