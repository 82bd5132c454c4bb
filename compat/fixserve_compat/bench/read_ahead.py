"""Measures how much longer a request waits if it arrives during a read-ahead."""

import time
from functools import partial
from itertools import count

from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.cases.prefixes import read_aheads_of, tool_round
from fixserve_compat.agents.helper import CHAT, Asker, user
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.workloads.requests import words

SERVERS = ("mlx-lm", "mlx-vlm", "llama-cpp", "llama-server")
_WORDS = 16_000
# The read-ahead has begun by then, and is far from its end.
_PAUSE_SECONDS = 0.9
_tasks = count()


def measure(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Compare a patched server with one that lacks only this fix."""
    name = f"during-a-read-ahead-{testbed.environment.server.name}"
    result = Comparison(name, "ms", "difference at most", 100)
    with (
        testbed.patched(without="read-ahead") as without,
        testbed.patched() as reading,
        asking(without) as idle,
        asking(reading) as busy,
    ):
        result.add_pairs(pairs, partial(_milliseconds, idle), partial(_milliseconds, busy))
        if (read_aheads_of(busy.server) or 0) < pairs:
            raise RuntimeError("the server has not read ahead after each task")
    return [result]


def _milliseconds(ask: Asker) -> float:
    """End a long task, and time a short request of another conversation soon after."""
    ask(CHAT, [user(f"Task {next(_tasks)}."), *tool_round(1, words(_WORDS))])
    time.sleep(_PAUSE_SECONDS)
    began = time.perf_counter()
    ask(CHAT, "Hi", max_tokens=1)
    return 1000 * (time.perf_counter() - began)
