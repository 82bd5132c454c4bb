"""What checkpoints save, what they cost a cold request, and how much memory they take."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fixserve_compat import Lab, LiveServer, Reply, chats
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.turns import seconds_in_turns
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.mlx_lm import serving as mlx_lm
from fixserve_compat.testbed import Testbed
from fixserve_compat.workloads import require


@dataclass(frozen=True)
class Setup:
    """`recomputing` names the scenes in which the unpatched server reads all, or nearly all."""

    server: str
    kind: str
    recomputing: tuple[str, ...]
    extra: dict[str, Any] = field(default_factory=dict)
    tight_budget: int = 6_000_000

    def serve(self, lab: Lab, **options: Any) -> Any:
        if self.server == "mlx-lm":
            return mlx_lm.serve(lab, kind=self.kind, **options)
        return llama_cpp.serve(lab, "--n_ctx", 9000, kind=self.kind, **options)


_ALL = ("next turn", "regenerate", "edit", "new chat")
SETUPS = {
    "mlx-lm-hybrid": Setup("mlx-lm", "hybrid", ("edit",)),
    "mlx-lm-hybrid-single": Setup("mlx-lm", "hybrid", _ALL, {"seed": 1}),
    "mlx-lm-sliding": Setup("mlx-lm", "sliding", ("edit",)),
    "mlx-lm-sliding-single": Setup("mlx-lm", "sliding", _ALL, {"seed": 1}),
    "llama-cpp-hybrid": Setup("llama-cpp", "hybrid", _ALL, tight_budget=150_000),
    "llama-cpp-sliding": Setup("llama-cpp", "sliding", ("switch back",)),
}
# About 8,000 tokens: a system prompt of 850, and turns of 242, some with a tool's result.
_LONG = partial(chats.history, system=850, size=112)
_TURNS = 26
_PAIRS_PER_ROUND = 12
_MEMORY_TURNS = 200


def _ask(setup: Setup, messages: chats.Messages, server: LiveServer) -> Reply:
    server.timeout = 1200
    # With a single token nothing generated would enter the cache, as it does in a real chat.
    return require(server.chat(messages, max_tokens=2, temperature=0, **setup.extra))


def first_token(testbed: Testbed, name: str, pairs: int) -> list[Comparison]:
    """The time of a request for two tokens. It takes long, so a round stands for 12 pairs."""
    setup, title = SETUPS[name], f"first-token-{name}"
    results = {"cold": Comparison(f"{title} cold", "ms", "ratio at most", 1.10)}
    for scene in setup.recomputing:
        results[scene] = Comparison(f"{title} {scene}", "ms", "ratio at most", 0.10)
    long_system = partial(chats.history, 1, system=8000)
    # Each scene, with the request that sets it up if the scene before it has not.
    script: list[tuple[str, chats.Messages | None, chats.Messages]] = [
        ("cold", None, _LONG(_TURNS)),
        ("next turn", None, _LONG(_TURNS + 1)),
        ("regenerate", None, _LONG(_TURNS + 1)),
        ("edit", None, chats.edited(_LONG(_TURNS), "user", _TURNS - 1)),
        ("switch back", chats.history(2, system=7), _LONG(_TURNS + 1)),
        ("new chat", long_system(topic="First"), long_system(topic="Other")),
    ]
    for _ in range(max(1, pairs // _PAIRS_PER_ROUND)):
        with (
            testbed.unpatched() as bare,
            testbed.patched() as fixed,
            setup.serve(bare) as first,
            setup.serve(fixed) as second,
        ):
            timed: Callable[[chats.Messages], list[float]] = partial(_time, setup, (first, second))
            timed([{"role": "user", "content": "Warm up. " * 30}])
            for scene, before, messages in (step for step in script if step[0] in results):
                if before:
                    timed(before)
                seconds = timed(messages)
                results[scene].unpatched.append(seconds[0] * 1000)
                results[scene].patched.append(seconds[1] * 1000)
    return list(results.values())


def _time(setup: Setup, servers: tuple[LiveServer, ...], messages: chats.Messages) -> list[float]:
    return seconds_in_turns(servers, partial(_ask, setup, messages))


def memory(testbed: Testbed, name: str, pairs: int) -> list[Comparison]:
    """Checkpoint bytes after each of 200 turns, against a budget too small to keep them all."""
    setup = SETUPS[name]
    budget = setup.tight_budget
    result = Comparison(f"memory-{name} (budget, held)", "MB", "peak ratio at most", 1.0)
    variables = {"FIXSERVE_CHECKPOINT_BYTES": str(budget)}
    with testbed.patched() as lab, setup.serve(lab, variables=variables) as server:
        for turn in range(1, _MEMORY_TURNS + 1):
            reply = _ask(setup, chats.history(turn, size=1), server)
            if turn > 1 and chats.computed_tokens(reply) > 100:
                raise RuntimeError(f"turn {turn} computed {chats.computed_tokens(reply)} tokens")
            held = server.get("/fixserve/status").events[0]["checkpoint_bytes"]["held"]
            result.unpatched.append(budget / 1e6)
            result.patched.append(held / 1e6)
    return [result]
