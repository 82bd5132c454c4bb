"""Spellings that llama-server would ignore work, and values that would abort it are bounded."""

from typing import Any

from fixserve import Request, RequestError, ServerFacts
from fixserve.protocol.openai import Chat
from fixserve.protocol.paths import at, objects_in
from fixserve_patches.shared.checks.fields import Fields, is_number, refuse
from fixserve_patches.shared.checks.penalties import repetition_penalty
from fixserve_patches.shared.checks.tolerance import tolerant

_WITH_SAMPLING = ("/completion", "/completions", "/infill")
# The server allocates a window before it looks at the context: 8 GB for the largest.
_WINDOWS = ("repeat_last_n", "dry_penalty_last_n")
_LARGEST_WINDOW = 2**24
_MAKE_A_GRAMMAR = ("grammar", "json_schema", "response_format", "tools")
# The server matches a name with a regex that recurses for each character. The APIs allow 128.
_LONGEST_TOOL_NAME = 1024


def _use_own_names(request: Request, facts: ServerFacts) -> dict[str, Any] | None:
    """Return the body with other servers' parameters under the names that this one reads."""
    if not request.path.endswith(_WITH_SAMPLING):
        return None
    fields = Fields(request.body)
    body = dict(request.body)
    if fields.get("repetition_penalty") is not None:
        body["repeat_penalty"] = repetition_penalty(fields) or 1.0
    window = fields.integer("repetition_context_size", 0, minus_one="the whole context")
    if window is None:
        window = facts.penalty_window
    if window is not None:
        tokens = facts.context_size if window < 0 else window
        if body.get("repeat_last_n") is None and tokens is not None:
            body["repeat_last_n"] = tokens
    if isinstance(body.get("stop"), str) and not isinstance(request.dialect, Chat):
        body["stop"] = [body["stop"]] if body["stop"] else []
    return body


accept_spellings = tolerant(
    _use_own_names,
    unread=("repetition_penalty", "repetition_context_size"),
    its_own=("repeat_penalty",),
)


def bound_samplers(request: Request, facts: ServerFacts) -> dict[str, Any] | None:
    """Bound or refuse the samplers' values that abort the server. It ignores all but numbers."""
    numbers = {name: value for name, value in request.body.items() if is_number(value)}
    changes: dict[str, Any] = {}
    # With these a token that the grammar bars can win, and the server then throws.
    for name in ("repeat_penalty", "typical_p"):
        if numbers.get(name, 0) < 0 and any(map(request.body.get, _MAKE_A_GRAMMAR)):
            refuse(name, "0 or more", numbers[name])
    if numbers.get("repeat_penalty") == 0:  # off, as for mlx-lm
        changes["repeat_penalty"] = 1.0
    version = numbers.get("mirostat", 0)
    if not 0 <= version <= 2:  # as builds after 9222 do it
        changes["mirostat"] = 0 if version < 0 else 2
    for name in _WINDOWS:
        if numbers.get(name, 0) > _LARGEST_WINDOW:
            changes[name] = facts.context_size or _LARGEST_WINDOW
    return {**request.body, **changes} if changes else None


def refuse_what_crashes(request: Request, facts: ServerFacts) -> None:
    """Refuse the values with which the server would overflow its stack."""
    for tool in objects_in(request.body.get("tools")):
        name = at(tool, ("function", "name"))
        if isinstance(name, str) and len(name.encode(errors="replace")) > _LONGEST_TOOL_NAME:
            message = f"A tool's name must have at most {_LONGEST_TOOL_NAME} bytes."
            raise RequestError("tools", message)
    # It is a graph of rules, which the server follows without looking for a cycle.
    parser = request.body.get("chat_parser")
    if parser and isinstance(parser, str):
        raise RequestError("chat_parser", "chat_parser is the server's own field. Leave it out.")
