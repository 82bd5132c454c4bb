"""Checks the penalties and their windows, under mlx-lm's names and llama.cpp's."""

from typing import Any

from fixserve import Request, RequestError, ServerFacts
from fixserve_patches.shared.checks.fields import MAX_INT, Fields

_KINDS = ("repetition", "presence", "frequency")
WINDOW_OF = {f"{kind}_penalty": f"{kind}_context_size" for kind in _KINDS}
_WHOLE = "the whole context"
# Enough to force a token. Much more, times its count, would overflow half precision.
_LARGEST_REWARD = -100.0


def check_penalties(request: Request, facts: ServerFacts) -> dict[str, Any]:
    fields = Fields(request.body)
    if (penalty := repetition_penalty(fields)) is not None:
        fields.body["repetition_penalty"] = penalty
    for name in ("presence_penalty", "frequency_penalty"):
        if (penalty := fields.number(name, -1e30, 1e30)) is not None:
            fields.body[name] = max(penalty, _LARGEST_REWARD)

    shared = fields.integer("repeat_last_n", 0, minus_one=_WHOLE)
    for kind, name in WINDOW_OF.items():
        window = fields.integer(name, 0, minus_one=_WHOLE)
        if window is None and shared == 0:  # llama.cpp's way to turn the penalties off
            fields.drop(kind)
        elif (window := shared if window is None else window) is not None:
            fields.body[name] = tokens_in(window)
    fields.drop("repeat_penalty", "repeat_last_n")
    return fields.body


def repetition_penalty(fields: Fields) -> float | None:
    """Under either of its names."""
    own = _repetition_penalty(fields, "repetition_penalty")
    if (alias := _repetition_penalty(fields, "repeat_penalty")) is not None:
        # 0 and 1 both mean "off", which is how clients fill in the name they do not use.
        if own not in (None, 0, 1) and alias not in (own, 0, 1):
            message = "repeat_penalty and repetition_penalty are one setting. Send one of them."
            raise RequestError("repeat_penalty", message)
        return alias if own in (None, 0, 1) else own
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
    return MAX_INT if window == -1 else window


def _repetition_penalty(fields: Fields, name: str) -> float | None:
    penalty = fields.number(name, 0, 1e30)
    if penalty and penalty < 0.01:  # logits are divided by it
        fields.refuse(name, "0 for none, or a number from 0.01 to 1e+30")
    return penalty
