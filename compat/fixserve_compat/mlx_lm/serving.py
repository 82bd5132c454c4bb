"""Starts mlx-lm's server on a tiny model."""

from contextlib import AbstractContextManager
from typing import Any

from fixserve_compat import Lab, LiveServer, Reply
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.workloads.requests import ONLY_WORDS, require

# What a request needs in order to take each of the server's two paths.
PATHS: dict[str, dict[str, Any]] = {"batch": {}, "single": {"seed": 1}}


def serve(
    lab: Lab, *flags: object, kind: str = "dense", **options: Any
) -> AbstractContextManager[LiveServer]:
    return lab.serve("--model", tiny_model(lab, kind), *flags, **options)


_cold_replies: dict[tuple[str, str], Reply] = {}


def reply_when_cold(lab: Lab, kind: str, prompt: str) -> Reply:
    """Return four words from a fresh server. Any release, patched or not, gives the same."""
    if (kind, prompt) not in _cold_replies:
        with serve(lab, kind=kind) as server:
            reply = server.complete(prompt, max_tokens=4, **ONLY_WORDS)
        _cold_replies[kind, prompt] = require(reply)
    return _cold_replies[kind, prompt]
