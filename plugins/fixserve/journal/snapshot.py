"""The snapshot of a process's fixes and counters, and the routes that show it."""

import json
from collections.abc import Mapping
from typing import Any

from fixserve.journal.entries import JOURNAL
from fixserve.journal.metrics import CONTENT_TYPE, render
from fixserve.journal.page import page
from fixserve.progress import steps
from fixserve.records import loaded_model, prompt_tokens, sampling, sizes
from fixserve.version import __version__

STATUS_PATH = "/fixserve/status"
PAGES = ("/fixserve/", "/fixserve")
ROUTES = (STATUS_PATH, "/fixserve/metrics", *PAGES)


def snapshot(servers: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the status of this process, with the given entries for its servers."""
    return {
        "fixserve": __version__,
        "servers": servers,
        "model": loaded_model(),
        "prompt_tokens": prompt_tokens(),
        "saved": JOURNAL.savings(),
        "sampling": sampling(),
        **sizes(),
        "requests": JOURNAL.shown(),
        "steps": steps(),
    }


def shown_at(route: str, status: Mapping[str, Any]) -> tuple[bytes, str]:
    """Return the body of one of `ROUTES`, and its content type."""
    if route in PAGES:
        return page(), "text/html; charset=utf-8"
    if route == STATUS_PATH:
        return json.dumps(status).encode(), "application/json"
    return render(status).encode(), CONTENT_TYPE
