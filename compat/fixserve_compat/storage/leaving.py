"""What becomes of a request whose client has left. Moments are told by the server's CPU time."""

import json
import time
from contextlib import closing
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab
from fixserve_compat.agents.cases.common import on_each
from fixserve_compat.chats import Messages
from fixserve_compat.memory import cpu_seconds
from fixserve_compat.storage.serving import Served, cold_replies, model_of, serve
from fixserve_compat.workloads import require, same_answer, words

_NO_DISK = {"FIXSERVE_DISK_CACHE_BYTES": "0"}
_CONTEXT = 32000
_PROMPT_WORDS = 3000
_WINDOW_SECONDS, _WINDOWS = 0.5, 8


def _leave(served: Served, body: dict[str, Any], after_seconds: float) -> None:
    until, deadline = cpu_seconds(served.server) + after_seconds, time.monotonic() + 60
    with closing(served.server.connection()) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), served.server.headers)
        while cpu_seconds(served.server) < until and time.monotonic() < deadline:
            time.sleep(0.005)


def _comes_to_rest(served: Served) -> bool:
    for _ in range(_WINDOWS):
        before = cpu_seconds(served.server)
        time.sleep(_WINDOW_SECONDS)
        if cpu_seconds(served.server) - before < _WINDOW_SECONDS / 10:
            return True
    return False


def _question(name: str, size: int = _PROMPT_WORDS) -> Messages:
    return [
        {"role": "system", "content": f"{name} {words(size)}"},
        {"role": "user", "content": "?"},
    ]


def left_without_a_stream(lab: Lab) -> Evidence:
    """The reply would go on for 30,000 tokens."""
    with serve(lab, model_of(lab, "dense"), context=_CONTEXT, variables=_NO_DISK) as served:
        right = require(served.ask(_question("A", 5)))
        _leave(served, served.body(_question("B", 5), max_tokens=30_000, logprobs=False), 0.3)
        yield Check("the server stops computing", has_stopped := _comes_to_rest(served))
        if has_stopped:
            yield same_answer("it answers as before", served.ask(_question("A", 5)), right)


def left_in_the_prefill(lab: Lab) -> Evidence:
    """The client leaves half-way through a hybrid model's prompt, with a stream and without."""
    model, chats = model_of(lab, "hybrid"), [_question(name) for name in "AB"]
    is_mlx = lab.environment.server.name.startswith("mlx")
    flags = ("--prefill-step-size" if is_mlx else "--n_batch", 128)
    flags = () if lab.environment.version == "0.30.7" else flags  # type: ignore[assignment]
    cold = cold_replies(lab, model, chats)
    with serve(lab, model, *flags, variables=_NO_DISK) as served:
        require(served.ask(_question("C", 5)))
        before = cpu_seconds(served.server)
        require(served.ask(_question("D"), max_tokens=1))
        half = (cpu_seconds(served.server) - before) / 2
        for stream, chat, right in zip((True, False), chats, cold, strict=True):
            _leave(served, served.body(chat, stream=stream), half)
            _comes_to_rest(served)
            turn = served.turn(chat)
            yield same_answer(f"stream={stream}: the retry has the cold text", turn.reply, right)
            yield Check(
                f"stream={stream}: it goes on from what was read",
                turn.computed < 0.85 * _PROMPT_WORDS,
                f"computed {turn.computed}",
            )


_PYTHON_SERVERS = ("mlx-lm", "mlx-vlm", "llama-cpp")
CASES: list[Case] = [
    case
    for run in (left_without_a_stream, left_in_the_prefill)
    for case in on_each("abandoned-requests", run, _PYTHON_SERVERS)
]
