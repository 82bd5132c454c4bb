"""Plays a script of inserts, steps and cancels, for the property test of batching."""

import copy
from importlib import import_module
from typing import Any

from fixserve_compat.mlx_lm.inside.driver import Host, alone, load, some_tokens


def play(folder: str, options: dict[str, int], script: list[list[Any]]) -> list[list[list[int]]]:
    """Return, for each sequence with a greedy sampler, its tokens and those of its cold run."""
    model = load(folder)
    host = Host(model, **options)
    rows: dict[int, tuple[list[int], dict[str, Any]]] = {}
    for action, argument in script:
        if action == "insert":
            uid, prompt = _insert(host, rows, argument)
            rows[uid] = (prompt, argument)
        elif action == "step":
            for _ in range(argument):
                host.step()
        elif action == "finish":
            host.finish()
        elif host.open:
            host.cancel(sorted(host.open)[argument % len(host.open)])
    host.finish()
    pairs = []
    for uid, (prompt, row) in rows.items():
        if row["sampler"] != "random":
            count = row["count"] if uid in host.caches else len(host.output[uid])
            expected = alone(model, prompt, count, _processors(row), _sampler(row))
            pairs.append([host.output[uid], expected])
    return pairs


def _insert(host: Host, rows: dict[int, Any], row: dict[str, Any]) -> tuple[int, list[int]]:
    new = some_tokens(row["length"], seed=len(rows))
    per_row = {"samplers": _sampler(row), "logits_processors": _processors(row)}
    before: list[int] = []
    if row["continues"] is not None and host.caches:
        earlier = sorted(host.caches)[row["continues"] % len(host.caches)]
        before = rows[earlier][0] + host.output[earlier]
        per_row["caches"] = copy.deepcopy(host.caches[earlier])
        if row["gives_tokens"] and host.staged:
            per_row["all_tokens"] = list(before)
    return host.insert(new, row["count"], **per_row), before + new


def _processors(row: dict[str, Any]) -> Any:
    if not row["window"]:
        return []
    # A penalty below 1 favours what came before, so the answer shows what the window held.
    return import_module("mlx_lm.sample_utils").make_logits_processors(
        repetition_penalty=0.4, repetition_context_size=row["window"]
    )


def _sampler(row: dict[str, Any]) -> Any:
    import mlx.core as mx

    make_sampler = import_module("mlx_lm.sample_utils").make_sampler
    return {
        "default": None,
        "greedy": make_sampler(0.0),
        "random": make_sampler(1.0, top_p=0.9),
        "least likely": lambda logprobs: mx.argmin(logprobs, axis=-1),
    }[row["sampler"]]
