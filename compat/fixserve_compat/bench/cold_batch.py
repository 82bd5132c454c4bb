"""Times eight cold prompts that reach a hybrid model together."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fixserve_compat import LiveServer
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.load import occupy_mlx_lm
from fixserve_compat.bench.turns import seconds_in_turns
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.mlx_lm.serving import serve
from fixserve_compat.workloads import chats
from fixserve_compat.workloads.requests import require, words

_CLIENTS = 8
_BLOCKER_TOKENS = 20
# For each client, the words of its four messages.
SHAPES: dict[str, Callable[[int], tuple[int, ...]]] = {
    # The bare server pads nothing here, while the turns end in other places in each.
    "equal": lambda n: (200, 20 + 13 * n, 150 - 7 * n, 150 - 6 * n),
    "unequal": lambda n: (100 + 30 * n, 20 + 13 * n, 90, 40 + 11 * n),
}


def _chat(shape: str, client: int) -> chats.Messages:
    roles = ("system", "user", "assistant", "user")
    sizes = SHAPES[shape](client)
    return [
        {"role": role, "content": f"{client} {words(size, client)}"}
        for role, size in zip(roles, sizes, strict=True)
    ]


def measure(testbed: Testbed, shape: str, pairs: int) -> list[Comparison]:
    result = Comparison(f"cold-batch-{shape}", "ms", "ratio at most", 1.10)
    for _ in range(pairs):
        with (
            testbed.unpatched() as bare,
            testbed.patched() as fixed,
            serve(bare, kind="hybrid", fresh=True) as first,
            serve(fixed, kind="hybrid", fresh=True) as second,
        ):
            for server in (first, second):
                require(server.complete("Warm up. " * 9, max_tokens=2))
            seconds = seconds_in_turns((first, second), partial(_load, shape))
        result.add(seconds[0] * 1000, seconds[1] * 1000)
    return [result]


def _load(shape: str, server: LiveServer) -> None:
    def client(index: int) -> None:
        require(server.chat(_chat(shape, index), max_tokens=2))

    with ThreadPoolExecutor(_CLIENTS + 1) as pool:
        occupy_mlx_lm(server, pool, {"max_tokens": _BLOCKER_TOKENS})
        list(pool.map(client, range(_CLIENTS)))
