"""Checks what a server has to prefill again after it was killed, or served another model."""

import json
import os
import signal
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer, Reply
from fixserve_compat.agents.cases.common import on_each
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.storage.serving import (
    Served,
    Turn,
    cold_replies,
    disk_variables,
    let_it_write,
    model_of,
    serve,
)
from fixserve_compat.workloads.chats import ALLOWANCE, Messages, edited, history
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import require, same_answer

_EDIT = "an edit"
_SWAPPED = ("hybrid", "dense")


def chat(turns: int, name: str = "A", topic: str = "Fruit") -> Messages:
    """Return a chat. Chats of two names share no prefix, and are as long as each other."""
    system, *rest = history(turns, topic=topic, system=200, size=25)
    usual = [message for message in rest if message["role"] != "tool"]
    return [system | {"content": f"{name} {system['content']}"}, *usual]


def follow_ups(name: str = "A") -> dict[str, Messages]:
    """Return the chats that follow `chat(6)`.

    Each shares more with that chat than the one before it does, so each needs the disk.
    """
    return {
        "a new chat": chat(1, name, "Other"),
        _EDIT: edited(chat(6, name), "user", 4),
        "the next turn": chat(7, name),
    }


def _warm_counts(served: Served) -> list[int]:
    """Return the tokens that each follow-up computes on a warm server.

    They are counted on a twin of the chat, and the chat itself is sent last. The replies are not
    checked, because some unpatched releases die of these requests.
    """
    served.ask(chat(6, "B"))
    counts = [served.turn(messages).computed for messages in follow_ups("B").values()]
    served.ask(chat(6))
    return counts


def judged(claim: str, turn: Turn, cold: Reply, most: float) -> Check:
    """Check that a turn has the cold run's text, and computes little more than `most` tokens."""
    same = same_answer(f"{claim}: the cold run's text, with little computed", turn.reply, cold)
    seen = f"{same.observed}; computed {turn.computed}, and {most} when warm"
    return Check(same.claim, same.holds and turn.computed <= most + ALLOWANCE, seen)


def _as_if_warm(served: Served, kind: str, warm: list[int], cold: list[Reply]) -> Evidence:
    environment = served.lab.environment
    saves_checkpoints = environment.server.name != "llama-server" or "!" in environment.version
    for (name, messages), count, right in zip(follow_ups().items(), warm, cold, strict=True):
        is_promised = name != _EDIT or saves_checkpoints or kind == "dense"
        yield judged(name, served.turn(messages), right, count if is_promised else float("inf"))


def _killed(lab: Lab, kind: str, *flags: object, **options: Any) -> Evidence:
    model = model_of(lab, kind)
    cold = cold_replies(lab, model, list(follow_ups().values()))
    with serve(lab, model, *flags, **options) as served:
        warm = _warm_counts(served)
        let_it_write(lab)
    with serve(lab, model, *flags, **options) as served:
        yield from _as_if_warm(served, kind, warm, cold)


def hybrid_after_a_kill(lab: Lab) -> Evidence:
    """The launch command is killed while idle, and started anew."""
    return _killed(lab, "hybrid", gateway=True)


def dense_after_a_kill(lab: Lab) -> Evidence:
    """The server is killed while idle, and started anew."""
    return _killed(lab, "dense")


def sliding_after_a_kill(lab: Lab) -> Evidence:
    """The chat is many windows long."""
    return _killed(lab, "sliding")


def draft_after_a_kill(lab: Lab) -> Evidence:
    """A draft model has a cache of its own."""
    if lab.environment.server.name == "mlx-lm":
        return _killed(lab, "dense", "--draft-model", model_of(lab, "draft"))
    return _with_llama_servers_draft(lab)


def _with_llama_servers_draft(lab: Lab) -> Evidence:
    """Kill a llama-server that has a draft model.

    Its logprobs differ with a draft. Build 9222 aborts on a restored slot, so it restores none.
    """
    model = model_of(lab, "dense")
    flags = llama_server.draft_flags(lab, "dense", 4)
    (right,) = cold_replies(lab, model, [chat(7)])
    with serve(lab, model, *flags) as served:
        first = require(served.ask(chat(6))).usage["prompt_tokens"]
        let_it_write(lab)
    with serve(lab, model, *flags) as served:
        turn = served.turn(chat(7), logprobs=False)
        added = turn.reply.usage.get("prompt_tokens", 0) - first
        most = float("inf") if lab.environment.version == "9222" else added
        yield judged("the next turn", turn, right, most)
        yield Check.equal("with no restart", restarts(served.server), 0)


def with_two_models(lab: Lab) -> AbstractContextManager[LiveServer]:
    """Start a server that loads one of two models at a time. Each has its kind for a name."""
    variables = disk_variables(lab)
    if lab.environment.server.name == "llama-server":
        flags = ("--metrics", "--models-max", 1)
        return llama_server.route(lab, *flags, kinds=_SWAPPED, images=False, variables=variables)
    models = [{"model": model_of(lab, kind), "model_alias": kind} for kind in _SWAPPED]
    config = {"host": "127.0.0.1", "models": [llama_cpp.OPTIONS | model for model in models]}
    file = lab.directory / "models.json"
    file.write_text(json.dumps(config))
    return lab.serve(
        "--config_file", file, ready="/docs", variables=variables, port_variable="PORT"
    )


def _there_and_back(served: Served, other: str, cold: list[Reply]) -> Evidence:
    warm = _warm_counts(served)
    require(replace(served, model=other).ask(chat(1)))
    require(served.ask([{"role": "user", "content": "Load it."}]))
    yield from _as_if_warm(served, _SWAPPED[0], warm, cold)


def another_model_and_back(lab: Lab) -> Evidence:
    """The server loads another model and then the first again, with no pause in between."""
    first = model_of(lab, _SWAPPED[0])
    second = model_of(lab, _SWAPPED[1])
    cold = cold_replies(lab, first, list(follow_ups().values()))
    if lab.environment.server.name.startswith("mlx"):
        with serve(lab, first) as served:
            yield from _there_and_back(served, second, cold)
    else:
        with with_two_models(lab) as server:
            yield from _there_and_back(Served(lab, server, _SWAPPED[0]), _SWAPPED[1], cold)


def clean_exit(lab: Lab) -> Evidence:
    """SIGTERM comes right after a reply."""
    model = model_of(lab, "dense")
    (right,) = cold_replies(lab, model, [chat(7)])
    with serve(lab, model, gateway=True) as served:
        first = require(served.ask(chat(6))).usage["prompt_tokens"]
        process = served.server.process
        assert process is not None
        os.kill(process.pid, signal.SIGTERM)
        deadline = time.monotonic() + 30
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        yield Check("it ends", process.poll() is not None, f"status {process.poll()}")
    with serve(lab, model, gateway=True) as served:
        turn = served.turn(chat(7))
        yield judged("the next turn", turn, right, turn.reply.usage.get("prompt_tokens", 0) - first)


_ON_ALL = (hybrid_after_a_kill, dense_after_a_kill, sliding_after_a_kill)
CASES: list[Case] = [
    *(
        case
        for run in (*_ON_ALL, another_model_and_back, clean_exit)
        for case in on_each("disk-cache", run)
    ),
    *on_each("disk-cache", draft_after_a_kill, ("mlx-lm", "llama-server")),
]
