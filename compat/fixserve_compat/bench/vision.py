"""Measures mlx-vlm's tokens per second, with eight clients that each send an image."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fixserve_compat import LiveServer
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.turns import add_speeds
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.mlx_vlm.serving import ask, question, serve
from fixserve_compat.workloads.requests import require, words

# The temperature of each client, and the share of upstream's speed to reach.
WORKLOADS = {
    "greedy": ([0.0] * 8, 0.98),
    "one-temperature": ([0.7] * 8, 0.98),
    "eight-temperatures": ([0.5 + client / 10 for client in range(8)], 0.98),
}
_TOKENS = 80


def measure(testbed: Testbed, name: str, pairs: int) -> list[Comparison]:
    temperatures, target = WORKLOADS[name]
    result = Comparison(f"vision-{name}", "tokens/s", "ratio at least", target)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        bodies = [
            question(bare, words(6, client), "square.png", temperature=temperature, stream=True)
            for client, temperature in enumerate(temperatures)
        ]
        starts = [partial(serve, lab, fresh=True) for lab in (bare, fixed)]
        add_speeds(result, pairs, starts, partial(_load, bodies), _TOKENS)
    return [result]


def _load(bodies: list[dict[str, Any]], tokens: int, server: LiveServer) -> int:
    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(lambda body: require(ask(server, body | {"max_tokens": tokens})), bodies))
    return len(bodies) * tokens
