"""Measures tokens per second through mlx-lm's server."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fixserve_compat import LiveServer
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.load import occupy_mlx_lm, require_full_length
from fixserve_compat.bench.turns import add_speeds
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.mlx_lm.models import smollm, tiny_model
from fixserve_compat.workloads.requests import words

# Model and clients: tokens in each reply, and the share of upstream's speed to keep.
WORKLOADS = {
    ("tiny", 1): (200, 0.95),
    ("tiny", 8): (80, 0.95),
    ("smollm2", 1): (16, 0.99),
    ("smollm2", 8): (8, 0.99),
}


def measure(testbed: Testbed, model: str, clients: int, pairs: int) -> list[Comparison]:
    tokens, target = WORKLOADS[model, clients]
    result = Comparison(f"throughput-{model}-{clients}", "tokens/s", "ratio at least", target)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        folder = tiny_model(bare, "dense") if model == "tiny" else smollm(bare)
        flags = ("--model", folder)
        starts = [partial(lab.serve, *flags, fresh=True) for lab in (bare, fixed)]
        add_speeds(result, pairs, starts, partial(_load, clients), tokens)
    return [result]


def _load(clients: int, tokens: int, server: LiveServer) -> int:
    # A penalty and a stream keep every per-token wrapper busy. The bias bars an early end.
    body = {"max_tokens": tokens, "repetition_penalty": 1.1, "logit_bias": {"2": -100}}

    def client(index: int) -> None:
        require_full_length(server.complete(words(3, index), stream=True, **body))

    # Without a reply that holds the server until all clients are in its queue, the first client
    # sometimes gets a step to itself, which moves a run by 5 to 10%.
    blocker_tokens = tokens // 2 if clients > 1 else 0
    with ThreadPoolExecutor(clients + 1) as pool:
        if blocker_tokens:
            occupy_mlx_lm(server, pool, body | {"max_tokens": blocker_tokens})
        list(pool.map(client, range(clients)))
    return clients * tokens + blocker_tokens
