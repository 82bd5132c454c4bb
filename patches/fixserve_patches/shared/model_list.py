"""The entries of /v1/models."""

from collections.abc import Callable

from fixserve.protocol.paths import Body, objects_in

ROUTES = ("/v1/models", "/models")
# OpenAI's clients need these.
_REQUIRED = {"object": "model", "created": 0, "owned_by": "local"}


def completed(listing: Body, own: str | None, context_of: Callable[[str], int | None]) -> Body:
    """With each model's context size. The server's `own` model comes first, and says so."""
    entries = objects_in(listing.get("data"))
    if own is not None and not any(entry.get("id") == own for entry in entries):
        entries.append({"id": own})
    for index, entry in enumerate(entries):
        # OpenRouter's name for it and vLLM's, since clients know one or the other.
        size = context_of(str(entry.get("id")))
        sizes = dict.fromkeys(("context_length", "max_model_len"), size) if size else {}
        mark = {"default": True} if entry.get("id") == own else {}
        entries[index] = {**_REQUIRED, **sizes, **entry, **mark}
    return {"object": "list", **listing, "data": sorted(entries, key=lambda e: e.get("id") != own)}
