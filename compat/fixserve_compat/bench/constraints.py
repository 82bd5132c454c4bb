"""Measures what a schema costs on mlx-lm, and what looking for tool calls costs a plain chat."""

from functools import partial
from typing import Any

from fixserve_compat import LiveServer
from fixserve_compat.agents.helper import RAMBLE, helper, user
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.load import require_full_length
from fixserve_compat.bench.turns import add_speeds, seconds_in_turns
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.mlx_lm.models import smollm

_TOKENS = 32
_PLAIN_TOKENS = 300
_TASK = "Tell a story."
_NO_END = {"2": -100}
_LINES = {"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": _TOKENS}
_SCHEMA = {"type": "object", "properties": {"story": _LINES}, "required": ["story"]}


def schema(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Compare two patched servers, of which the one counted as unpatched gets no schema."""
    result = Comparison("constrained-smollm2", "tokens/s", "ratio at least", 0.95)
    wanted = {"type": "json_schema", "json_schema": {"name": "story", "schema": _SCHEMA}}
    with testbed.patched() as lab:
        start = partial(lab.serve, "--model", smollm(lab), gateway=True)
        with start() as first, start() as second:
            for server in (first, second):  # each reads the vocabulary once
                _write(server, _TASK, 1, logit_bias=_NO_END, response_format=wanted)
            for number in range(pairs):
                # Two processes differ in speed, so they swap their parts after each pair.
                free, bound = (first, second) if number % 2 else (second, first)
                bodies = {free: {}, bound: {"response_format": wanted}}
                seconds = seconds_in_turns((free, bound), partial(_story, bodies))
                result.add(_TOKENS / seconds[0], _TOKENS / seconds[1])
    return [result]


def _story(bodies: dict[LiveServer, Any], server: LiveServer) -> None:
    _write(server, _TASK, _TOKENS, logit_bias=_NO_END, **bodies[server])


def plain_chat(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Compare a server with and without the two fixes, on the scripted model, which is fast."""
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
    require_full_length(server.chat([user(text)], max_tokens=tokens, stream=True, **body))
    return tokens
