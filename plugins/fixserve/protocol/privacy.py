"""Tells whether a request is private, which means that nothing of it may be written to disk."""

from collections.abc import Iterable, Mapping

from fixserve.protocol.paths import Body

# `fixserve connect` has each agent that it starts send this header, with the agent's name.
AGENT_HEADER = "x-fixserve-agent"
# The gateway sends this header to its child, since a translated body has lost the client's fields.
PRIVATE_HEADER = "x-fixserve-private"
# Some servers take a string or 0 for a flag.
_FALSE = (False, "false")


def is_private(body: Body, header_names: Iterable[str]) -> bool:
    """Return whether the request with this body and these headers must stay off the disk."""
    names = {name.lower() for name in header_names}
    if PRIVATE_HEADER in names:
        return True
    # An agent writes its own transcript to disk, and Codex always sends `store: false`.
    if AGENT_HEADER in names:
        return False
    # llama-server's Messages and Responses routes take its own fields under `extra_params`.
    return _opts_out(body) or _opts_out(body.get("extra_params"))


def _opts_out(fields: object) -> bool:
    if not isinstance(fields, Mapping):
        return False
    return (
        fields.get("store") in _FALSE
        or fields.get("cache_prompt") in _FALSE
        # OpenAI's clients have spelled it in both ways.
        or fields.get("prompt_cache_retention") in ("in_memory", "in-memory")
    )
