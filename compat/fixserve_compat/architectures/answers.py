"""Holds what a model said, step by step, and how far two such answers lie apart."""

import math
from collections.abc import Iterable
from typing import Any, TypedDict

# How many of the likeliest tokens a server is asked for, and how many a cold run keeps.
ASKED = 5
KEPT = 20
# The gaps between a few runs are a small sample of a wide spread.
_SPREAD = 3


class Step(TypedDict):
    """The greedy token, and the log-probabilities of it and its rivals. Tokens are ids or texts."""

    token: str
    logprobs: dict[str, float]


def steps_by_text(entries: list[dict[str, Any]]) -> list[Step]:
    """Read log-probabilities in OpenAI's shape. Of tokens with one text, the likeliest counts."""

    def step(entry: dict[str, Any]) -> Step:
        known = sorted((entry, *(entry.get("top_logprobs") or ())), key=lambda e: e["logprob"])
        return {"token": entry["token"], "logprobs": {e["token"]: e["logprob"] for e in known}}

    return list(map(step, entries))


def rounding(pairs: Iterable[tuple[list[Step], list[Step]]], least: float, most: float) -> float:
    """Return the largest gap that rounding explains, from runs that sum in different orders.

    A fault can part such runs too, so `most` bounds what they may excuse.
    """
    return min(max(_SPREAD * max(gap(*pair) for pair in pairs), least), most)


def gap(answer: list[Step], cold: list[Step]) -> float:
    """Return the largest difference in log-probability, up to the first token that differs.

    Two tokens that are all but tied give a small gap, whichever of them wins.
    """
    if not answer or not cold:
        return 0.0 if answer == cold else math.inf
    gaps = []
    for ours, theirs in zip(answer, cold, strict=False):
        right = theirs["logprobs"]
        least = min(right.values())
        for token, value in ours["logprobs"].items():
            if token in right:
                gaps.append(abs(value - right[token]))
            else:  # the cold run gave it at most the least of those that it kept
                gaps.append(max(value - least, 0.0))
        if ours["token"] != theirs["token"]:
            gaps.append(right[theirs["token"]] - right.get(ours["token"], least))
            break
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)
