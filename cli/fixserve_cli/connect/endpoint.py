"""Asks a running server for all that a client has to know of it."""

from collections.abc import Mapping
from dataclasses import dataclass

from fixserve import FixserveError
from fixserve.errors import printable, suggestion
from fixserve.journal.remote import fetch
from fixserve.protocol.paths import Body, objects_in

DUMMY_KEY = "no-key"
_MAX_REPLY_TOKENS = 32000


@dataclass(frozen=True)
class Endpoint:
    """The server and model for an agent. `url` has no /v1, and `key` may be a dummy."""

    url: str
    key: str
    model: str
    context: int

    @property
    def reply_limit(self) -> int:
        """The most tokens of a reply. Agents keep this much of the context free."""
        return min(_MAX_REPLY_TOKENS, self.context // 4)


def endpoint_at(url: str, key: str | None, wanted: str | None, context: int | None) -> Endpoint:
    """Ask the server for its model and that model's context size."""
    # This checks the key. Some servers list their models without one, and the agent would then
    # fail with a less clear message.
    fetch(url, "/fixserve/status", key, {"servers"})
    entries = objects_in(fetch(url, "/v1/models", key, {"data"})["data"])
    listed = {str(entry.get("id")): entry for entry in entries}
    name = wanted or _default_model(listed)
    if name is None:
        names = ", ".join(listed) or "none"
        message = f"No model is loaded. Name one with --model. It has: {names}."
        raise FixserveError(printable(message))
    if name not in listed:
        raise FixserveError(printable(f"{url} lists no model {name!r}.{suggestion(name, listed)}"))
    size = context or listed[name].get("context_length")
    if type(size) is not int:
        message = f"{url} does not tell the context size of {name!r}. Give it with --context."
        raise FixserveError(message)
    return Endpoint(url, key or DUMMY_KEY, name, size)


def _default_model(listed: Mapping[str, Body]) -> str | None:
    """Return the only model, or else the one that the server marks as its default."""
    if len(listed) == 1:
        return next(iter(listed))
    return next((name for name, entry in listed.items() if entry.get("default")), None)
