"""Completes the entries of /v1/models."""

from collections.abc import Callable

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
        defaults: dict[str, object] = dict(_REQUIRED)
        if size := context_of(str(entry.get("id"))):
            # These are OpenRouter's name and vLLM's, since clients know one or the other.
            defaults.update(context_length=size, max_model_len=size)
        complete = {**defaults, **entry}
        if entry.get("id") == own:
            complete["default"] = True
        entries.append(complete)
    entries.sort(key=lambda entry: entry.get("id") != own)
    return {"object": "list", **listing, "data": entries}
