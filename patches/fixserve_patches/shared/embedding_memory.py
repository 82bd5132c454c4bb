"""Estimates the memory that llama.cpp needs to embed a text in one pass."""

from fixserve.errors import readable_size

_FLOAT_BYTES = 4
# Activations of one layer that are alive together, in units of the model's width.
_ACTIVATIONS = 16


def one_pass_bytes(tokens: int, *, width: int, heads: int, vocabulary: int) -> int:
    """Return an upper bound, which holds without flash attention too.

    Each head has a score for each pair of tokens, and there is one mask of that size. Many builds
    also reserve logits for each token.
    """
    attention = (heads + 1) * tokens**2
    return _FLOAT_BYTES * (attention + tokens * (_ACTIVATIONS * width + vocabulary))


def too_large_for_memory(tokens: int, needed: int, room: int) -> str:
    """Return the message for a text whose single pass does not fit in memory."""
    return (
        f"This model reads a text in one pass. For {tokens} tokens that may take "
        f"{readable_size(needed)}, and {readable_size(room)} can be spared."
    )
