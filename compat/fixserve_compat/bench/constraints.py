"""What a schema costs on mlx-lm, and what reading for calls costs a chat without tools."""

from functools import partial
from typing import Any

from fixserve_compat import LiveServer
from fixserve_compat.agents.helper import RAMBLE, helper, user
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.turns import add_speeds, seconds_in_turns
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.mlx_lm.models import smollm
from fixserve_compat.workloads.requests import require

_TOKENS, _PLAIN_TOKENS = 32, 300
_LINES = {"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": _TOKENS}
_SCHEMA = {"type": "object", "properties": {"story": _LINES}, "required": ["story"]}


def schema(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Both servers are patched. The one counted as unpatched gets no schema."""
    result = Comparison("constrained-smollm2", "tokens/s", "ratio at least", 0.95)
    wanted = {"type": "json_schema", "json_schema": {"name": "story", "schema": _SCHEMA}}
    with testbed.patched() as lab:
        start = partial(lab.serve, "--model", smollm(lab), gateway=True)
        with start() as first, start() as second:
            for number in range(-2, pairs):  # each server reads the vocabulary once
                servers = (first, second) if number % 2 else (second, first)
                bodies = dict(zip(servers, ({}, {"response_format": wanted}), strict=True))
                tokens = _TOKENS if number >= 0 else 1
                seconds = seconds_in_turns(servers, partial(_story, bodies, tokens))
                if number >= 0:
                    result.add(tokens / seconds[0], tokens / seconds[1])
    return [result]


def _story(bodies: dict[LiveServer, Any], tokens: int, server: LiveServer) -> None:
    _write(server, "Tell a story.", tokens, logit_bias={"2": -100}, **bodies[server])


def plain_chat(testbed: Testbed, pairs: int) -> list[Comparison]:
    """On the scripted model, which is fast. One server goes without the two fixes."""
    result = Comparison("reading-for-calls", "tokens/s", "ratio at least", 0.99)
    with testbed.patched(without="tool-calls,constraints") as bare, testbed.patched() as fixed:
        starts = [
            partial(lab.serve, "--model", helper() / "mlx", gateway=True) for lab in (bare, fixed)
        ]
        add_speeds(
            result, pairs, starts, lambda n, server: _write(server, RAMBLE, n), _PLAIN_TOKENS
        )
    return [result]


def _write(server: LiveServer, text: str, tokens: int, **body: Any) -> int:
    reply = require(server.chat([user(text)], max_tokens=tokens, stream=True, **body))
    if reply.choices[-1]["finish_reason"] != "length":
        raise RuntimeError(f"a reply ended early: {reply}")
    return tokens
