"""Counts the tokens that a real agent waits for in a long session, on a scripted model."""

import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from fixserve_compat import LiveServer
from fixserve_compat.agents import long_session
from fixserve_compat.agents.helper import user
from fixserve_compat.agents.recorder import Recorded
from fixserve_compat.agents.scripted import serve
from fixserve_compat.agents.waiting import computed_for, excess_of_each
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.harness.testbed import Testbed

SERVERS = ("mlx-lm", "llama-server")
KINDS = ("dense", "hybrid")
_PAUSE_SECONDS = 5
_MOST_EXCESS = 64
_LEAST_REUSE = 95
# The others flatten the conversation into one text for their summary.
_CONTINUE_TO_COMPACT = ("claude", "codex")


def measure(testbed: Testbed, agent: str, kind: str, pairs: int) -> list[Comparison]:
    """Run the session once on each side, since its counts do not vary as times do."""
    name = f"agent-{agent}-{testbed.environment.server.name}-{kind}"
    model = long_session.model_for(agent, is_hybrid=kind == "hybrid")
    with testbed.patched() as lab, serve(lab, model) as server:
        requests = _drive(agent, server, _PAUSE_SECONDS)
        excesses = excess_of_each(requests, partial(_count, server))
        bare = None
        # The bare server may lack the agent's API, or refuse its history.
        refused = suppress(long_session.RefusedError)
        with testbed.unpatched() as bare_lab, serve(bare_lab, model) as bare_server, refused:
            bare = _drive(agent, bare_server, 0, described_by=server)

    total = sum(map(computed_for, requests))
    if bare is None:
        computed = Comparison(
            f"{name} computed, with no bare", "tokens", "difference at most", None
        )
        computed.add(0, total)
    else:
        computed = Comparison(f"{name} computed", "tokens", "ratio at most", 1)
        computed.add(sum(map(computed_for, bare)), total)
    excess = Comparison(f"{name} beyond new text", "tokens", "difference at most", _MOST_EXCESS)
    excess.add(0, max(each for each in excesses if each is not None))
    if agent not in _CONTINUE_TO_COMPACT:
        return [computed, excess]
    missed = Comparison(
        f"{name} compaction not reused", "%", "difference at most", 100 - _LEAST_REUSE
    )
    summaries = (each for each in requests if long_session.is_a_compaction(agent, each))
    missed.add(0, max(100 * computed_for(each) / (each.usage.prompt or 1) for each in summaries))
    return [computed, excess, missed]


def _drive(
    agent: str, server: LiveServer, pause: float, described_by: LiveServer | None = None
) -> list[Recorded]:
    with tempfile.TemporaryDirectory(prefix="fixserve-") as folder:
        return long_session.drive(agent, server, Path(folder), pause, described_by)


def _count(server: LiveServer, text: str) -> int:
    """Return the tokens of a text, with the few that the template writes around a turn."""
    body = {"model": "default_model", "messages": [user(text or ".")]}
    return int(server.post("/v1/messages/count_tokens", body).events[0]["input_tokens"])
