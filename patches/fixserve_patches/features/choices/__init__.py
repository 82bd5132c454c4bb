"""The fix that gives a request its `n` choices. Only the gateway imports the layer."""

from collections.abc import Mapping
from typing import Any

from fixserve import Fix, record

MAX_CHOICES = 8


def choices(
    server: str,
    *,
    symptom: str = "`n` is ignored, and one choice comes back.",
    layer: str = f"{__name__}.layer:Choices",
) -> Fix:
    return Fix(
        id=f"{server}.choices",
        symptom=symptom,
        remedy=f"The gateway asks for up to {MAX_CHOICES} one after the other, and joins them.",
        layers=(layer,),
    )


def choices_wanted(body: Mapping[str, Any]) -> int:
    count = body.get("n")
    is_whole = type(count) is int or (isinstance(count, float) and count.is_integer())
    return max(int(body["n"]), 1) if is_whole else 1


def warn_of_one_choice(fix_id: str, body: Mapping[str, Any]) -> None:
    """Inside a server, where `n` arrives only if no gateway has dealt with it."""
    if choices_wanted(body) > 1:
        record(fix_id, "warned", "n needs the gateway; the reply has one choice", once=True)
    if choices_wanted({"n": body.get("best_of")}) > 1:
        record(fix_id, "warned", "the server ignores best_of", once=True)
