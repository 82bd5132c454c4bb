"""Times the same load on several servers."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial

import psutil

from fixserve_compat import LiveServer
from fixserve_compat.bench.comparison import Comparison

_TURN_SECONDS = 0.05
# Two processes of one program differ in speed, so no pair of servers gets to decide.
PAIRS_PER_START = 2

Start = Callable[[], AbstractContextManager[LiveServer]]


def add_speeds(
    result: Comparison,
    pairs: int,
    starts: Sequence[Start],
    load: Callable[[int, LiveServer], int],
    tokens: int,
) -> None:
    """Add pairs of speeds to `result`. `starts` give an unpatched and a patched server.

    `load` asks for replies of a length, and returns how many tokens that made.
    """
    made: dict[LiveServer, int] = {}

    def counted_load(server: LiveServer) -> None:
        made[server] = load(tokens, server)

    while len(result.patched) < pairs:
        with starts[0]() as first, starts[1]() as second:
            seconds_in_turns((first, second), partial(load, 2))
            for _ in range(PAIRS_PER_START):
                times = seconds_in_turns((first, second), counted_load)
                result.add(made[first] / times[0], made[second] / times[1])


def seconds_in_turns(
    servers: Sequence[LiveServer], load: Callable[[LiveServer], object]
) -> list[float]:
    """Run the load on both, but let only one process run at a time, and count its time alone.

    A shared machine's speed drifts by several percent within seconds. Short turns cancel that.
    """
    seconds = [0.0] * len(servers)
    loads: dict[int, Future[object]] = {}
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


@contextmanager
def stopped(server: LiveServer) -> Iterator[None]:
    """Keep a server from running, so that its work does not slow the one that is timed."""
    _signal(server, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal(server, signal.SIGCONT)


def _signal(server: LiveServer, number: int) -> None:
    assert server.process is not None
    for pid in _family(server.process.pid):
        os.kill(pid, number)


@cache
def _family(pid: int) -> list[int]:
    """Return a process and its children. It is cached, because the search would skew a turn."""
    return [pid, *(child.pid for child in psutil.Process(pid).children())]
