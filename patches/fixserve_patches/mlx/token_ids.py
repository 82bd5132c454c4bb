"""Accepts token ids of any integer type, and keeps corrupt ones out."""

import operator
import threading
from collections import deque
from typing import Any

from fixserve import record
from fixserve_patches.mlx.adapter.core import Array, as_list, mx
from fixserve_patches.mlx.failure import BadTokenError


class TokenIdGuard(threading.local):
    """A guard that keeps bad ids out of the model, without waiting for the device.

    A sampled id is fed to the next step before Python sees it, so it is clamped on the device
    to the last id. Only when that id comes out are the recent raw ids read.
    """

    def __init__(self, fix_id: str, what: str = "a token id outside the vocabulary") -> None:
        self._what = what
        self._last = -1
        self._fix_id = fix_id
        self._recent: deque[tuple[Array, int]] = deque(maxlen=1024)

    def clamp(self, ids: Array, vocabulary_size: int) -> Array:
        """Return the ids with each one outside the vocabulary replaced by the last id."""
        last = vocabulary_size - 1
        self._last = last
        self._recent.append((ids, last))
        if ids.dtype == mx.uint32:
            return mx.minimum(ids, last)
        wide = ids.astype(mx.int64)
        return mx.where((wide < 0) | (wide > last), last, wide).astype(mx.uint32)

    def clamp_again(self, ids: Array) -> Array:
        """Clamp ids that have been kept since the latest `clamp`, to the same vocabulary."""
        return self.clamp(ids, self._last + 1)

    def check(self, token: int, uid: int | None = None, size: int = 0) -> None:
        """Raise `BadTokenError` if a token that is about to be handed out stands for a bad id.

        Pass the vocabulary's `size` where the latest `clamp` may have been another model's.
        """
        last_id = size - 1 if size else self._last
        if token != last_id:
            return
        recent = [(as_list(ids.reshape(-1)), last) for ids, last in self._recent]
        self._recent.clear()
        for raw_ids, last in recent:
            if any(not 0 <= raw <= last for raw in raw_ids):
                raise BadTokenError(self._fix_id, self._what, uid)


def as_ids(sampled: object, logprobs: Array) -> Array:
    """Return what a sampler gave as an MLX array of integers, or raise TypeError."""
    if not isinstance(sampled, mx.array):
        values: Any = sampled.tolist() if hasattr(sampled, "tolist") else sampled
        sampled = mx.array(values).reshape(logprobs.shape[:-1])
    if not mx.issubdtype(sampled.dtype, mx.integer):
        raise TypeError(f"A sampler must return integer token ids, not {sampled.dtype}.")
    return sampled


def plain_ints(tokens: Any, fix_id: str) -> Any:
    """Return token ids of any integer type as a list of Python integers."""
    if isinstance(tokens, list) and set(map(type, tokens)) <= {int}:
        return tokens
    record(fix_id, "repaired", "converted token ids to Python integers", once=True)
    items = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    return [operator.index(item.item() if hasattr(item, "item") else item) for item in items]
