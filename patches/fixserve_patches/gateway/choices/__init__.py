"""The fix that gives a request its `n` choices. Only the gateway imports the layer."""

from collections.abc import Mapping
from typing import Any

from fixserve import Fix, RequestError

MAX_CHOICES = 8


def choices(
    server: str,
    *,
    symptom: str = "`n` is ignored, and one choice comes back.",
    layer: str = f"{__name__}.layer:Choices",
) -> Fix:
    """Return a server's fix."""
    return Fix(
        id=f"{server}.choices",
        symptom=symptom,
        remedy=f"The gateway asks for up to {MAX_CHOICES} one after the other, and joins them.",
        layers=(layer,),
    )


def choices_wanted(body: Mapping[str, Any]) -> int:
    """Return how many choices a request asks for."""
    count = body.get("n")
    is_whole = type(count) is int or (isinstance(count, float) and count.is_integer())
    return max(int(body["n"]), 1) if is_whole else 1


def check_one_choice(body: Mapping[str, Any]) -> None:
    """Refuse more than the one choice that a Python server makes."""
    if choices_wanted(body) > 1:
        message = "n above 1 needs fixserve's gateway. Send a request for each choice."
        raise RequestError("n", message)
    if choices_wanted({"n": body.get("best_of")}) > 1:
        message = "This server cannot pick the best of several replies. Leave out best_of."
        raise RequestError("best_of", message)
