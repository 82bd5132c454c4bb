"""Measures what it costs that the gateway serves an API from chat completions."""

import json
from functools import partial

import psutil

from fixserve_compat import LiveServer
from fixserve_compat.agents.helper import (
    ANTHROPIC_TOOL,
    CHAT,
    FUNCTION,
    MESSAGES,
    RESPONSES,
    Asker,
    helper,
    user,
)
from fixserve_compat.agents.scripted import serve
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.turns import seconds_in_turns
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.workloads.requests import words

ROUTES = {"messages": MESSAGES, "responses": RESPONSES}
_TOKENS = 64
_SHORT = 200
_LONG = 2000
# The system counts a process's time in steps of 10 ms.
_BYTES_PER_SAMPLE = 2_000_000


def stream(testbed: Testbed, api: str, pairs: int) -> list[Comparison]:
    """Compare two patched servers. The one counted as unpatched is asked for chat completions."""
    result = Comparison(f"translated-{api}", "tokens/s", "ratio at least", 0.98)
    flags = ("--host", "127.0.0.1", "--model", llama_cpp.smollm_gguf(), "--verbose", False)
    with testbed.patched() as lab:
        start = partial(lab.serve, *flags, ready="/docs", gateway=True)
        with start() as first, start() as second:
            # Two processes differ in speed, so they swap their parts after each pair.
            for number in range(-1, pairs):
                servers = (first, second) if number % 2 else (second, first)
                routes = dict(zip(servers, (CHAT, ROUTES[api]), strict=True))
                seconds = seconds_in_turns(servers, partial(_story, routes))
                if number >= 0:  # the first pair only warms up
                    result.add(_TOKENS / seconds[0], _TOKENS / seconds[1])
    return [result]


def _story(routes: dict[LiveServer, str], server: LiveServer) -> None:
    limit = {"max_output_tokens" if routes[server] == RESPONSES else "max_tokens": _TOKENS}
    no_end = {"logit_bias": {"0": -100, "2": -100}}
    said = Asker(server)(routes[server], "Tell a story.", stream=True, **limit, **no_end)
    if said.finish != "length":
        raise RuntimeError(f"a reply ended early: {said}")


def long_history(testbed: Testbed, api: str, pairs: int) -> list[Comparison]:
    """Compare the gateway's CPU time for two histories. The server refuses both as too long."""
    name = f"long-history-{api}-{testbed.environment.server.name}"
    result = Comparison(name, "ms", "ratio at most", _LONG / _SHORT)
    with testbed.patched() as lab, serve(lab, helper(1024)) as server:
        sides = [partial(_cost, server, ROUTES[api], _history(api, n)) for n in (_SHORT, _LONG)]
        sides[0]()
        result.add_pairs(pairs, *sides)
    return [result]


def _history(api: str, count: int) -> bytes:
    """Return a body with `count` messages: questions, calls, their results and answers."""
    turns: list[object] = []
    for number in range(count // 4):
        text = words(20, number)
        name = f"call_{number}"
        if api == "messages":
            use = {"type": "tool_use", "id": name, "name": "look", "input": {"path": text}}
            result = {"type": "tool_result", "tool_use_id": name, "content": text}
            called = [{"role": "assistant", "content": [use]}, user([result])]
        else:
            call = {"type": "function_call", "call_id": name, "name": "look", "arguments": "{}"}
            called = [call, {"type": "function_call_output", "call_id": name, "output": text}]
        turns += [user(text), *called, {"role": "assistant", "content": text}]
    turns[-1] = user("Go on.")
    bodies = {
        "messages": {"messages": turns, "tools": [ANTHROPIC_TOOL], "max_tokens": 1},
        "responses": {"input": turns, "tools": [{"type": "function", **FUNCTION}]},
    }
    return json.dumps(bodies[api]).encode()


def _cost(server: LiveServer, route: str, body: bytes) -> float:
    assert server.process is not None
    gateway = psutil.Process(server.process.pid)
    before = sum(gateway.cpu_times()[:2])
    repeats = _BYTES_PER_SAMPLE // len(body)
    for _ in range(repeats):
        reply = server.post(route, body)
        if "context_length_exceeded" not in str(reply.error):
            raise RuntimeError(f"the history did not reach the model: {reply}")
    return (sum(gateway.cpu_times()[:2]) - before) * 1000 / repeats
