"""Sampling values that abort llama-server or hold it up. It ignores those that are no numbers."""

from typing import Any

from fixserve import Request, ServerFacts
from fixserve_patches.checks.fields import is_number, refuse

# The server allocates a window before it looks at the context: 8 GB for the largest.
_WINDOWS = ("repeat_last_n", "dry_penalty_last_n")
_LARGEST_WINDOW = 2**24
_MAKE_A_GRAMMAR = ("grammar", "json_schema", "response_format", "tools", "text")


def bound_samplers(request: Request, facts: ServerFacts) -> dict[str, Any] | None:
    numbers = {name: value for name, value in request.body.items() if is_number(value)}
    changes: dict[str, Any] = {}
    # With these a token that the grammar bars can win, and the server then throws.
    for name in ("repeat_penalty", "typical_p"):
        if numbers.get(name, 0) < 0 and any(map(request.body.get, _MAKE_A_GRAMMAR)):
            refuse(name, "0 or more", numbers[name])
    if numbers.get("repeat_penalty") == 0:  # off, as for mlx-lm
        changes["repeat_penalty"] = 1.0
    if not 0 <= (version := numbers.get("mirostat", 0)) <= 2:  # as builds after 9222 do it
        changes["mirostat"] = 0 if version < 0 else 2
    for name in _WINDOWS:
        if numbers.get(name, 0) > _LARGEST_WINDOW:
            changes[name] = facts.context_size or _LARGEST_WINDOW
    return {**request.body, **changes} if changes else None
