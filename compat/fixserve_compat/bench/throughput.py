"""Tokens per second through mlx-lm's server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fixserve_compat import LiveServer
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.turns import seconds_in_turns
from fixserve_compat.mlx_lm.models import smollm, tiny_model
from fixserve_compat.testbed import Testbed
from fixserve_compat.workloads import require, words

# Model and clients: tokens in each reply, and the share of upstream's speed to keep.
WORKLOADS = {
    ("tiny", 1): (200, 0.95),
    ("tiny", 8): (80, 0.95),
    ("smollm2", 1): (16, 0.99),
    ("smollm2", 8): (8, 0.99),
}
# Two processes of one program differ in speed, so no pair of servers gets to decide.
_PAIRS_PER_START = 2


def measure(testbed: Testbed, model: str, clients: int, pairs: int) -> list[Comparison]:
    tokens, target = WORKLOADS[model, clients]
    total = clients * tokens + _doorstop_tokens(clients, tokens)
    result = Comparison(f"throughput-{model}-{clients}", "tokens/s", "ratio at least", target)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        folder = tiny_model(bare, "dense") if model == "tiny" else smollm(bare)
        while len(result.patched) < pairs:
            flags = ("--model", folder)
            with bare.serve(*flags) as first, fixed.serve(*flags) as second:
                servers = (first, second)
                seconds_in_turns(servers, partial(_load, clients, 1))
                for _ in range(_PAIRS_PER_START):
                    times = seconds_in_turns(servers, partial(_load, clients, tokens))
                    result.unpatched.append(total / times[0])
                    result.patched.append(total / times[1])
    return [result]


def _load(clients: int, tokens: int, server: LiveServer) -> None:
    # A penalty and a stream keep every per-token wrapper busy. The bias bars an early end.
    body = {"max_tokens": tokens, "repetition_penalty": 1.1, "logit_bias": {"2": -100}}

    def client(index: int) -> None:
        reply = require(server.complete(words(3, index), stream=True, **body))
        if reply.choices[-1]["finish_reason"] != "length":
            raise RuntimeError(f"a reply ended early: {reply}")

    with ThreadPoolExecutor(clients + 1) as pool:
        if count := _doorstop_tokens(clients, tokens):
            begun = threading.Event()
            doorstop = body | {"prompt": "Wait", "max_tokens": count, "stream": True, "seed": 1}
            pool.submit(server.post, "/v1/completions", doorstop, begun.set)
            begun.wait(server.timeout)
        list(pool.map(client, range(clients)))


def _doorstop_tokens(clients: int, tokens: int) -> int:
    """The length of a reply that holds the server until all clients are in its queue.

    Without it the first client sometimes gets a step to itself, which moves a run by 5 to 10%.
    """
    return tokens // 2 if clients > 1 else 0
