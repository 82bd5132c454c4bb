"""Checks the penalties and their windows, under mlx-lm's names and llama.cpp's."""

from typing import Any

from fixserve import Request, RequestError, ServerFacts
from fixserve_patches.shared.checks.fields import MAX_INT, Fields

WINDOW_OF = {
    "repetition_penalty": "repetition_context_size",
    "presence_penalty": "presence_context_size",
    "frequency_penalty": "frequency_context_size",
}
# These values of a repetition penalty all mean "off". Clients put one in the name they do not use.
_OFF = (None, 0, 1)
_WHOLE_CONTEXT = "the whole context"
# Enough to force a token. Much more, times its count, would overflow half precision.
_LARGEST_REWARD = -100.0


def check_penalties(request: Request, facts: ServerFacts) -> dict[str, Any]:
    fields = Fields(request.body)
    penalty = repetition_penalty(fields)
    if penalty is not None:
        fields.body["repetition_penalty"] = penalty
    for name in ("presence_penalty", "frequency_penalty"):
        penalty = fields.number(name, -1e30, 1e30)
        if penalty is not None:
            fields.body[name] = max(penalty, _LARGEST_REWARD)

    shared_window = fields.integer("repeat_last_n", 0, minus_one=_WHOLE_CONTEXT)
    for penalty_name, window_name in WINDOW_OF.items():
        window = fields.integer(window_name, 0, minus_one=_WHOLE_CONTEXT)
        if window is not None:
            fields.body[window_name] = tokens_in(window)
        elif shared_window == 0:  # llama.cpp's way to turn the penalties off
            fields.drop(penalty_name)
        elif shared_window is not None:
            fields.body[window_name] = tokens_in(shared_window)
    fields.drop("repeat_penalty", "repeat_last_n")
    return fields.body


def repetition_penalty(fields: Fields) -> float | None:
    """Return the repetition penalty, which a request may give under either of its names."""
    own = _repetition_penalty(fields, "repetition_penalty")
    alias = _repetition_penalty(fields, "repeat_penalty")
    if alias is None:
        return own
    if own in _OFF:
        return alias
    if alias not in _OFF and alias != own:
        message = "repeat_penalty and repetition_penalty are one setting. Send one of them."
        raise RequestError("repeat_penalty", message)
    return own


def default_penalty_window(request: Request, facts: ServerFacts) -> dict[str, Any] | None:
    """Give the server's window to each penalty that came without one."""
    if facts.penalty_window is None:
        return None
    body = dict(request.body)
    for penalty, name in WINDOW_OF.items():
        if body.get(penalty) and body.get(name) is None:
            body[name] = tokens_in(facts.penalty_window)
    return body


def tokens_in(window: int) -> int:
    """Return the length of a window, where -1 stands for the whole context."""
    return MAX_INT if window == -1 else window


def _repetition_penalty(fields: Fields, name: str) -> float | None:
    penalty = fields.number(name, 0, 1e30)
    if penalty and penalty < 0.01:  # logits are divided by it
        fields.refuse(name, "0 for none, or a number from 0.01 to 1e+30")
    return penalty
