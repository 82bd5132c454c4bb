"""Measures a server's peak memory under eight agents, whose contexts are three times its budget."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from fixserve_compat import Lab, Reply
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.storage.serving import Served, model_of, serve
from fixserve_compat.workloads.chats import Messages, history
from fixserve_compat.workloads.killing import server_pid
from fixserve_compat.workloads.requests import require, words

SERVERS = ("mlx-lm", "mlx-vlm", "llama-cpp")
_AGENTS = 8
_TURNS = 2
_BUDGET = 240_000_000
_ROW_BYTES = 2**16
_TOKENS = 3 * _BUDGET // _ROW_BYTES // _AGENTS
_CONTEXT = _TOKENS + 105
_SECONDS_BETWEEN_SAMPLES = 0.001


def measure(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Measure resident memory, less what the process holds with a model of no size."""
    name = testbed.environment.server.name
    result = Comparison(f"budget-{name} (budget, peak)", "MB", "peak ratio at most", 1.10)
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        with serve(bare, model_of(bare, "wide"), context=_CONTEXT, seconds=1200) as served:
            right = [_work(served, agent) for agent in range(_AGENTS)]
        texts, peak = _run(fixed)
    if texts != right:
        raise RuntimeError(f"under the budget the agents got {texts}, where {right} is right")
    result.add(_BUDGET / 1e6, peak / 1e6)
    return [result]


def _run(lab: Lab) -> tuple[list[list[str]], int]:
    flags = ("--cache", True) if lab.environment.server.name == "llama-cpp" else ()
    start = partial(serve, lab, gateway=True, seconds=1200)
    small = model_of(lab, "dense")
    with start(small, context=256) as served:
        require(served.ask(history(1)))
        baseline = _process(served).memory_info().rss - _size(small)
    variables = {"FIXSERVE_MEMORY_BYTES": str(_BUDGET)}
    with (
        start(model_of(lab, "wide"), *flags, context=_CONTEXT, variables=variables) as served,
        ThreadPoolExecutor(_AGENTS + 1) as pool,
    ):
        done = threading.Event()
        peak = pool.submit(_peak, _process(served), done)
        try:
            texts = list(pool.map(partial(_work, served), range(_AGENTS)))
        finally:
            done.set()
    return texts, peak.result() - baseline


def _work(served: Served, agent: int) -> list[str]:
    replies: list[Reply] = []
    for turn in range(1, _TURNS + 1):
        system: Messages = [{"role": "system", "content": f"{agent} {words(_TOKENS, agent)}"}]
        rest = [message for message in history(turn, size=5)[1:] if message["role"] != "tool"]
        replies.append(require(served.ask([*system, *rest], logprobs=False)))
    return [reply.text for reply in replies]


def _process(served: Served) -> psutil.Process:
    return psutil.Process(server_pid(served.server))


def _size(model: str) -> int:
    files = Path(model).glob("*.safetensors") if Path(model).is_dir() else [Path(model)]
    return sum(file.stat().st_size for file in files)


def _peak(process: psutil.Process, done: threading.Event) -> int:
    peak = 0
    while not done.wait(_SECONDS_BETWEEN_SAMPLES):
        peak = max(peak, process.memory_info().rss)
    return peak
