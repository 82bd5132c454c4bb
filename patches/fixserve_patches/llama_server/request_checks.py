"""Spellings that other servers take, and that llama-server would ignore in silence."""

from typing import Any

from fixserve import Request, ServerFacts
from fixserve_patches.checks.fields import Fields
from fixserve_patches.checks.penalties import repetition_penalty
from fixserve_patches.checks.tolerance import tolerant

_WITH_SAMPLING = ("/completion", "/completions", "/infill", "/responses")


def _use_own_names(request: Request, facts: ServerFacts) -> dict[str, Any] | None:
    if not request.path.endswith(_WITH_SAMPLING):
        return None
    fields, body = Fields(request.body), dict(request.body)
    if fields.get("repetition_penalty") is not None:
        body["repeat_penalty"] = repetition_penalty(fields) or 1.0
    window = fields.integer("repetition_context_size", 0, minus_one="the whole context")
    if (window := facts.penalty_window if window is None else window) is not None:
        tokens = facts.context_size if window < 0 else window
        if body.get("repeat_last_n") is None and tokens is not None:
            body["repeat_last_n"] = tokens
    if isinstance(body.get("stop"), str) and not request.path.endswith("/chat/completions"):
        body["stop"] = [body["stop"]] if body["stop"] else []
    return body


accept_spellings = tolerant(
    _use_own_names,
    unread=("repetition_penalty", "repetition_context_size"),
    its_own=("repeat_penalty",),
)
