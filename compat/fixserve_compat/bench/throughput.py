"""Tokens per second through mlx-lm's server."""

import os
import signal
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from fixserve_compat import LiveServer
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.mlx_lm.models import smollm, tiny_model
from fixserve_compat.mlx_lm.workloads import require, words
from fixserve_compat.testbed import Testbed

# Model and clients: tokens in each reply, and the share of upstream's speed to keep.
WORKLOADS = {
    ("tiny", 1): (200, 0.95),
    ("tiny", 8): (80, 0.95),
    ("smollm2", 1): (16, 0.99),
    ("smollm2", 8): (8, 0.99),
}
# Two processes of one program differ in speed, so no pair of servers gets to decide.
_PAIRS_PER_START = 2
_TURN_SECONDS = 0.05


def measure(testbed: Testbed, model: str, clients: int, pairs: int) -> Comparison:
    tokens, target = WORKLOADS[model, clients]
    result = Comparison(f"throughput-{model}-{clients}", "tokens/s", "ratio at least", target)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        folder = tiny_model(bare, "dense") if model == "tiny" else smollm(bare)
        while len(result.patched) < pairs:
            with bare.serve("--model", folder) as first, fixed.serve("--model", folder) as second:
                servers = (first, second)
                _seconds_in_turns(servers, clients, 1)
                for _ in range(_PAIRS_PER_START):
                    times = _seconds_in_turns(servers, clients, tokens)
                    result.unpatched.append(clients * tokens / times[0])
                    result.patched.append(clients * tokens / times[1])
    return result


def _seconds_in_turns(servers: Sequence[LiveServer], clients: int, tokens: int) -> list[float]:
    """Run the load on both, but let only one process run at a time, and count its time alone.

    A shared machine's speed drifts by several percent within seconds. Short turns cancel that.
    """
    seconds, loads = [0.0] * len(servers), dict[int, Future[None]]()
    with ThreadPoolExecutor() as pool:
        try:
            for server in servers:
                _signal(server, signal.SIGSTOP)
            while not loads or not all(load.done() for load in loads.values()):
                for index, server in enumerate(servers):
                    start = time.perf_counter()
                    if index not in loads:
                        loads[index] = pool.submit(_load, server, clients, tokens)
                    if not loads[index].done():
                        _signal(server, signal.SIGCONT)
                        wait([loads[index]], _TURN_SECONDS)
                        _signal(server, signal.SIGSTOP)
                        seconds[index] += time.perf_counter() - start
        finally:
            for server in servers:
                _signal(server, signal.SIGCONT)
    for load in loads.values():
        load.result()
    return seconds


def _signal(server: LiveServer, number: int) -> None:
    assert server.process is not None
    os.kill(server.process.pid, number)


def _load(server: LiveServer, clients: int, tokens: int) -> None:
    # A penalty and a stream keep every per-token wrapper busy. The bias bars an early end.
    body = {"max_tokens": tokens, "repetition_penalty": 1.1, "logit_bias": {"2": -100}}

    def client(index: int) -> None:
        reply = require(server.complete(words(3, index), stream=True, **body))
        if reply.choices[-1]["finish_reason"] != "length":
            raise RuntimeError(f"a reply ended early: {reply}")

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
