"""Measures drafts from the prompt: with SmolLM3-3B on llama.cpp, and where they lose on mlx-lm."""

import colorsys
import inspect
import json
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from fixserve_compat import Lab, LiveServer
from fixserve_compat.agents.copier import REQUEST_TO_COPY, copier
from fixserve_compat.agents.helper import user
from fixserve_compat.agents.scripted import serve
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.gateway import SMOLLM3
from fixserve_compat.bench.turns import PAIRS_PER_START, seconds_in_turns
from fixserve_compat.harness import passes
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.workloads.requests import require

SERVERS = ("llama-cpp", "llama-server")
_FILE = "\n".join(map(inspect.getsource, (colorsys.rgb_to_yiq, colorsys.hsv_to_rgb)))
_EDIT = json.dumps({"name": "edit", "arguments": {"old_string": "...", "new_string": "..."}})
# Each has what the model is asked, and the least ratio to the bare server's speed.
WORKLOADS = {
    "rewrite": (
        f"{_FILE}\nWrite this whole file again, with `hsv_to_rgb` renamed to `to_rgb`.",
        1.7,
    ),
    "edit": (
        f"{_FILE}\nAdd a docstring to `rgb_to_yiq`. Answer only with a call in the form {_EDIT}, "
        "in which `old_string` has all five lines of the function, and `new_string` all six.",
        1.25,
    ),
    "prose": ("Tell me about the life of bees, in one paragraph.", 0.98),
}
# These sizes of ngram-simple take the fewest rows and passes, each on one of the workloads.
_HAND_SET = ((6, 15), (12, 15))
_CONTEXT = 2048
_SECONDS = 600
_SLOW_DRAFT_SECONDS = 0.2
_PASS_SECONDS = 0.01


def trained(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Compare with the bare server, and on llama-server also with its best hand-set drafts."""
    name = testbed.environment.server.name
    results = []
    for workload, rounds in _rounds_by_workload(testbed, pairs).items():
        title = f"drafts-{name}-smollm3 {workload}"
        to_bare = Comparison(title, "tokens/s", "ratio at least", WORKLOADS[workload][1])
        to_best = Comparison(f"{title}, to hand-set", "tokens/s", "ratio at least", 0.98)
        ours, plain, *hand_set = zip(*rounds, strict=True)
        # A user keeps one set of flags. To pick the better in each round would pick its noise.
        best = max(hand_set, key=statistics.median, default=())
        for comparison, others in ((to_bare, plain), (to_best, best)):
            for other, own in zip(others, ours, strict=False):
                comparison.add(other, own)
        results += [each for each in (to_bare, to_best) if each.patched]
    return results


def _rounds_by_workload(testbed: Testbed, pairs: int) -> dict[str, list[list[float]]]:
    """Return each round's speeds: under fixserve, bare, and with each set of hand-set flags."""
    is_llama_server = testbed.environment.server.name == "llama-server"
    # On llama-cpp-python the fix times its own steps, which a stop between turns would spoil.
    speeds = _speeds_in_turns if is_llama_server else _speeds_one_by_one
    rounds: dict[str, list[list[float]]] = {workload: [] for workload in WORKLOADS}
    with testbed.unpatched() as bare, testbed.patched() as fixed:
        for _ in range(0, pairs, PAIRS_PER_START):
            starts = [_start(fixed), _start(bare)]
            if is_llama_server:
                starts += [_start(bare, *_ngram_flags(*sizes)) for sizes in _HAND_SET]
            with ExitStack() as running:
                servers = [running.enter_context(start) for start in starts]
                for workload, (question, _target) in WORKLOADS.items():
                    chat = chat_of(question)
                    rounds[workload] += [speeds(servers, chat) for _ in range(PAIRS_PER_START)]
    return rounds


def losing(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Compare with mlx-lm without the fix, where a pass with a draft is made 20 times as slow."""
    result = Comparison("drafts-that-lose", "tokens/s", "ratio at least", 0.97)
    prepare = (passes.inject, passes.DENSE, _PASS_SECONDS, 0, _SLOW_DRAFT_SECONDS)
    chat = {"messages": [user(REQUEST_TO_COPY)], "max_tokens": 1000}
    with testbed.patched(without="prompt-drafts") as without, testbed.patched() as drafting:
        starts = [
            serve(lab, copier(), gateway=False, prepare=prepare) for lab in (without, drafting)
        ]
        with starts[0] as first, starts[1] as second:
            result.add_pairs(pairs, partial(_speed, first, chat), partial(_speed, second, chat))
    return [result]


def chat_of(question: str) -> dict[str, Any]:
    """Return a request that SmolLM3 answers without thinking."""
    return {
        "messages": [{"role": "system", "content": "/no_think"}, user(question)],
        "max_tokens": 400,
    }


def _ngram_flags(matched: int, drafted: int) -> Sequence[object]:
    sizes = ("--spec-ngram-simple-size-n", matched, "--spec-ngram-simple-size-m", drafted)
    return ("--spec-type", "ngram-simple", *sizes)


def _start(lab: Lab, *more: object) -> AbstractContextManager[LiveServer]:
    model = SMOLLM3.path()
    if lab.environment.server.name == "llama-server":
        return lab.serve("-m", model, "-c", _CONTEXT, "-t", 2, *more, seconds=_SECONDS)
    flags = ("--host", "127.0.0.1", "--model", model, "--n_ctx", _CONTEXT, "--verbose", False)
    flags_for_speed = ("--logits_all", False, "--n_threads", 2)
    return lab.serve(*flags, *flags_for_speed, ready="/docs", fresh=True, seconds=_SECONDS)


def _speeds_one_by_one(servers: Sequence[LiveServer], chat: Mapping[str, Any]) -> list[float]:
    return [_speed(server, chat) for server in servers]


def _speeds_in_turns(servers: Sequence[LiveServer], chat: Mapping[str, Any]) -> list[float]:
    for server in servers:
        _read_prompt(server, chat)
    tokens: dict[LiveServer, int] = {}
    seconds = seconds_in_turns(servers, lambda each: tokens.update({each: _write(each, chat)}))
    return [tokens[server] / taken for server, taken in zip(servers, seconds, strict=True)]


def _speed(server: LiveServer, chat: Mapping[str, Any]) -> float:
    """Return the tokens a second of a reply, whose prompt the server has read before."""
    _read_prompt(server, chat)
    began = time.perf_counter()
    return _write(server, chat) / (time.perf_counter() - began)


def _read_prompt(server: LiveServer, chat: Mapping[str, Any]) -> None:
    _write(server, {**chat, "max_tokens": 1})


def _write(server: LiveServer, chat: Mapping[str, Any]) -> int:
    """Have a greedy reply written, and return its number of tokens."""
    reply = require(server.chat(**chat, temperature=0, repeat_penalty=1))
    return int(reply.usage["completion_tokens"])
