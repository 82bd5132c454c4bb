"""Completes the entries of /v1/models."""

import os
from collections.abc import Callable
from datetime import datetime, timezone

from fixserve.protocol.paths import Body, objects_in

ROUTES = ("/v1/models", "/models")
# OpenAI's clients need these.
_REQUIRED = {"object": "model", "created": 0, "owned_by": "local"}


def completed(listing: Body, own: str | None, context_of: Callable[[str], int | None]) -> Body:
    """Return the listing with context sizes, and the server's `own` model first, as the default."""
    given = objects_in(listing.get("data"))
    if own is not None and not any(entry.get("id") == own for entry in given):
        given.append({"id": own})
    entries = []
    for entry in given:
        defaults: dict[str, object] = {**_REQUIRED, **_for_anthropic(entry)}
        if size := context_of(str(entry.get("id"))):
            # These are OpenRouter's name, vLLM's and Anthropic's. A client knows one of them.
            defaults.update(context_length=size, max_model_len=size, max_input_tokens=size)
        complete = {**defaults, **entry}
        if entry.get("id") == own:
            complete["default"] = True
        entries.append(complete)
    entries.sort(key=lambda entry: entry.get("id") != own)
    ids = [entry.get("id") for entry in entries] or [None]
    page = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return {"object": "list", **page, **listing, "data": entries}


def _for_anthropic(entry: Body) -> Body:
    """Return the fields that Anthropic's clients need in an entry."""
    created = entry.get("created")
    time = datetime.fromtimestamp(created if isinstance(created, (int, float)) else 0, timezone.utc)
    return {
        "type": "model",
        "display_name": os.path.basename(str(entry.get("id"))),
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
    }
