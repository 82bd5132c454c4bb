"""Measures the memory and the CPU time of a server's processes."""

import sys
import time
from contextlib import suppress

import psutil

from fixserve_compat.harness.live import LiveServer


def megabytes(server: LiveServer) -> float:
    """Return the resident memory, including that of a gateway's child and a router's models."""
    total = 0
    for process in family(server):
        with suppress(psutil.NoSuchProcess):  # such as a compiler that MLX has run
            total += process.memory_info().rss
    return total / 1e6


def cpu_seconds(server: LiveServer, *, with_children: bool = True) -> float:
    """Return the CPU time that the server has used so far."""
    processes = family(server)
    if not with_children:
        processes = processes[:1]
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += _cpu_seconds(process)
    return total


def _cpu_seconds(process: psutil.Process) -> float:
    if sys.platform == "linux":
        # Linux has a clock for each process, which is finer than its ticks of 10 ms.
        # This is the id that clock_getcpuclockid(3) gives for it.
        clock = (~process.pid << 3) | 2
        with suppress(OSError):
            return time.clock_gettime(clock)
    times = process.cpu_times()
    return times.user + times.system


def family(server: LiveServer) -> list[psutil.Process]:
    """Return the server's process, followed by all that it has started."""
    assert server.process is not None
    own = psutil.Process(server.process.pid)
    return [own, *own.children(recursive=True)]
