"""Keeps a reply within the model's context, for `context-limit` on the Python servers."""

from fixserve import record
from fixserve.errors import ContextFullError

# For a model whose configuration names no context size.
_LONGEST_REPLY_IF_UNKNOWN = 32768


def reply_limit(fix_id: str, prompt: int, context: int | None, limit: int | None) -> int:
    """Return the most tokens that a reply may have. Refuse a prompt that leaves no room."""
    if context is None:
        return _LONGEST_REPLY_IF_UNKNOWN if limit is None else limit
    if prompt >= context:
        record(fix_id, "refused", f"a prompt of {prompt} tokens for a context of {context}")
        raise ContextFullError(prompt, context)
    room = context - prompt
    return room if limit is None else min(limit, room)
