"""Measures what the guard against loops costs, on a scripted model that thinks in one."""

from functools import partial

from fixserve_compat import LiveServer
from fixserve_compat.agents.helper import user
from fixserve_compat.agents.scripted import model_in, serve
from fixserve_compat.agents.thinker import BROOD, thinker
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.load import require_full_length
from fixserve_compat.bench.turns import add_speeds
from fixserve_compat.harness.testbed import Testbed

# This is enough for the guard to be on for the whole reply, and too little for it to step in.
_TOKENS = 1080


def measure(testbed: Testbed, pairs: int) -> list[Comparison]:
    """Compare a patched server with one that lacks only this fix."""
    name = f"loop-guard-{testbed.environment.server.name}"
    result = Comparison(name, "tokens/s", "ratio at least", 0.995)
    with testbed.patched(without="loop-guard") as without, testbed.patched() as guarded:
        starts = [partial(serve, lab, thinker()) for lab in (without, guarded)]
        add_speeds(result, pairs, starts, partial(_think, model_in(guarded, thinker())), _TOKENS)
    return [result]


def _think(model: str, tokens: int, server: LiveServer) -> int:
    body = {"model": model, "max_tokens": tokens, "temperature": 0, "stream": True}
    require_full_length(server.chat([user(BROOD)], **body))
    return tokens
