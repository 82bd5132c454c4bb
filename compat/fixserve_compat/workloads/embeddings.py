"""Asks a server for embeddings, and compares them."""

from typing import Any

from fixserve_compat import Check, LiveServer, Reply
from fixserve_compat.workloads.requests import words

# This text has 902 tokens, which is more than the usual batch of 512.
LONG_TEXT = f"{words(600)} {words(302, 5)}"
_ROUNDING = 2e-3


def embed(server: LiveServer, texts: str | list[str], **body: object) -> Reply:
    return server.post("/v1/embeddings", {"input": texts, **body})


def vectors_in(reply: Reply) -> list[Any]:
    return [entry["embedding"] for entry in reply.events[0]["data"]] if reply.status == 200 else []


def same_vectors(claim: str, reply: Reply, expected: list[Any]) -> Check:
    """Check that a reply holds the expected vectors, apart from rounding."""
    if reply.status != 200:
        return Check(claim, False, str(reply))
    ours = _numbers(vectors_in(reply))
    theirs = _numbers(expected)
    if not theirs or len(ours) != len(theirs):
        return Check(claim, False, f"{len(ours)} numbers, where {len(theirs)} are right")
    gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / max(map(abs, theirs))
    return Check(claim, gap < _ROUNDING, f"they differ by up to {gap:.1e} of the largest")


def _numbers(nested: Any) -> list[float]:
    """Flatten nested lists of numbers."""
    if not isinstance(nested, list):
        return [nested]
    return [number for item in nested for number in _numbers(item)]
