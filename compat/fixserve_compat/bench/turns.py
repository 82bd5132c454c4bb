"""Times the same load on several servers."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

import psutil

from fixserve_compat import LiveServer

_TURN_SECONDS = 0.05


def seconds_in_turns(
    servers: Sequence[LiveServer], load: Callable[[LiveServer], object]
) -> list[float]:
    """Run the load on both, but let only one process run at a time, and count its time alone.

    A shared machine's speed drifts by several percent within seconds. Short turns cancel that.
    """
    seconds, loads = [0.0] * len(servers), dict[int, Future[object]]()
    with ThreadPoolExecutor() as pool:
        try:
            for server in servers:
                _signal(server, signal.SIGSTOP)
            while not loads or not all(each.done() for each in loads.values()):
                for index, server in enumerate(servers):
                    start = time.perf_counter()
                    if index not in loads:
                        loads[index] = pool.submit(load, server)
                    if not loads[index].done():
                        _signal(server, signal.SIGCONT)
                        wait([loads[index]], _TURN_SECONDS)
                        _signal(server, signal.SIGSTOP)
                        seconds[index] += time.perf_counter() - start
        finally:
            for server in servers:
                _signal(server, signal.SIGCONT)
    for each in loads.values():
        each.result()
    return seconds


def _signal(server: LiveServer, number: int) -> None:
    assert server.process is not None
    for pid in _family(server.process.pid):
        os.kill(pid, number)


@cache
def _family(pid: int) -> list[int]:
    """With a gateway's children. Looking for them takes longer than a turn may lose."""
    return [pid, *(child.pid for child in psutil.Process(pid).children())]
