"""Cases in which a client leaves its request. Moments are measured in the server's CPU time."""

import json
import time
from contextlib import closing
from typing import Any

from fixserve_compat import Case, Check, Evidence, Lab, LiveServer
from fixserve_compat.agents.cases.common import WITH_TEXT_MODELS, asking
from fixserve_compat.agents.helper import CHAT, ENDLESS_CALL, GREETING, OTHER_TOOL, user
from fixserve_compat.agents.slips import tools_for
from fixserve_compat.harness.memory import cpu_seconds
from fixserve_compat.storage.serving import cold_replies, model_of, serve
from fixserve_compat.workloads.chats import Messages
from fixserve_compat.workloads.requests import require, same_answer, words

_NO_DISK = {"FIXSERVE_DISK_CACHE_BYTES": "0"}
_CONTEXT = 32000
_PROMPT_WORDS = 3000
_WINDOW_SECONDS = 0.5
_WINDOWS = 8


def _leave(server: LiveServer, body: dict[str, Any], after_seconds: float) -> None:
    """Send a chat, and close the connection once the server has computed for `after_seconds`."""
    until = cpu_seconds(server) + after_seconds
    deadline = time.monotonic() + 60
    with closing(server.connection()) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), server.headers)
        while cpu_seconds(server) < until and time.monotonic() < deadline:
            time.sleep(0.005)


def _comes_to_rest(server: LiveServer) -> bool:
    """Wait for the server to stop computing, and return whether it does."""
    for _ in range(_WINDOWS):
        before = cpu_seconds(server)
        time.sleep(_WINDOW_SECONDS)
        if cpu_seconds(server) - before < _WINDOW_SECONDS / 10:
            return True
    return False


def _question(name: str, size: int = _PROMPT_WORDS) -> Messages:
    return [
        {"role": "system", "content": f"{name} {words(size)}"},
        {"role": "user", "content": "?"},
    ]


def left_without_a_stream(lab: Lab, kind: str = "dense") -> Evidence:
    """A client leaves a request without a stream, whose reply would go on for 30,000 tokens."""
    with serve(lab, model_of(lab, kind), context=_CONTEXT, variables=_NO_DISK) as served:
        right = require(served.ask(_question("A", 5)))
        endless = served.body(_question("B", 5), max_tokens=30_000, logprobs=False)
        _leave(served.server, endless, 0.3)
        has_stopped = _comes_to_rest(served.server)
        yield Check("the server stops computing", has_stopped)
        if has_stopped:
            yield same_answer("it answers as before", served.ask(_question("A", 5)), right)


def left_without_a_batch(lab: Lab) -> Evidence:
    """A client leaves a release that generates in its event loop and loads only vision models."""
    return left_without_a_stream(lab, "gemma")


def left_in_a_tool_call(lab: Lab) -> Evidence:
    """The model streams a call without end, whose text is held back. So nothing is being sent."""
    tools = tools_for(CHAT, OTHER_TOOL)
    for gateway in {False, lab.patched}:
        with asking(lab, gateway=gateway, variables=_NO_DISK) as ask:
            require(ask(CHAT, "Hi").reply)
            body = {"model": ask.model, "messages": [user(ENDLESS_CALL)], "tools": tools}
            _leave(ask.server, body | {"stream": True, "temperature": 0, "max_tokens": 30_000}, 1)
            has_stopped = _comes_to_rest(ask.server)
            yield Check(f"gateway={gateway}: the server stops computing", has_stopped)
            if has_stopped:
                yield Check.equal(f"gateway={gateway}: it goes on", ask(CHAT, "Ho").text, GREETING)


def left_in_the_prefill(lab: Lab) -> Evidence:
    """The client leaves a third into a hybrid model's prompt, with a stream and without."""
    name = lab.environment.server.name
    version = lab.environment.version
    # Unpatched, that release serves a hybrid model only once.
    model = model_of(lab, "dense" if version == "0.3.16" else "hybrid")
    flag = "--prefill-step-size" if name.startswith("mlx") else "--n_batch"
    flags = () if version == "0.30.7" else (flag, 128)
    chats = [_question("A"), _question("B")]
    cold = cold_replies(lab, model, chats)
    with serve(lab, model, *flags, variables=_NO_DISK) as served:
        require(served.ask(_question("C", 5)))
        before = cpu_seconds(served.server)
        require(served.ask(_question("D"), max_tokens=1))
        # Any later, and mlx-vlm's own checkpoint at 2,048 tokens may save the work.
        third = (cpu_seconds(served.server) - before) / 3
        for stream, chat, right in zip((True, False), chats, cold, strict=True):
            _leave(served.server, served.body(chat, stream=stream), third)
            _comes_to_rest(served.server)
            turn = served.turn(chat)
            yield same_answer(f"stream={stream}: the retry has the cold text", turn.reply, right)
            yield Check(
                f"stream={stream}: it goes on from what was read",
                turn.computed < 0.85 * _PROMPT_WORDS,
                f"computed {turn.computed}",
            )


def left_at_any_time(lab: Lab) -> Evidence:
    """A client leaves during a reply, and during a prefill.

    These servers keep a cut prefill anyway, and the fix must not change that.
    """
    yield from left_without_a_stream(lab)
    yield from left_in_the_prefill(lab)


CASES = [
    *(
        Case(f"{server}.abandoned-requests", run, versions=versions)
        for server, versions in (("mlx-lm", ">=0.31"), ("mlx-vlm", WITH_TEXT_MODELS))
        for run in (left_without_a_stream, left_in_the_prefill)
    ),
    Case("mlx-lm.abandoned-requests", left_in_a_tool_call),
    Case("mlx-vlm.abandoned-requests", left_without_a_batch, versions="<0.5"),
    Case("mlx-lm.abandoned-requests", left_at_any_time, versions="<0.31"),
    Case("llama-cpp.abandoned-requests", left_at_any_time),
]
