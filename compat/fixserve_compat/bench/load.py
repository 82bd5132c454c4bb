"""Holds what the benchmarks' loads have in common."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fixserve_compat import LiveServer, Reply
from fixserve_compat.workloads.requests import require


def require_full_length(reply: Reply) -> None:
    """Raise unless the reply ran to its token limit, as a measure of speed assumes."""
    if require(reply).choices[-1]["finish_reason"] != "length":
        raise RuntimeError(f"a reply ended early: {reply}")


def occupy_mlx_lm(server: LiveServer, pool: ThreadPoolExecutor, body: dict[str, Any]) -> None:
    """Start a reply that keeps mlx-lm busy, so that the next requests queue and start together.

    The seed makes the server give that reply its whole attention.
    """
    begun = threading.Event()
    blocker = body | {"prompt": "Wait", "stream": True, "seed": 1}
    pool.submit(server.post, "/v1/completions", blocker, begun.set)
    begun.wait(server.timeout)
