"""Puts cache rows into the form that upstream's merge, extend and extract handle rightly."""

import copy
from typing import Any

from fixserve import Wrap
from fixserve_patches.mlx_lm.upstream import CACHE, ONE_STAGE, Wrapped, caches, mx
from fixserve_patches.mlx_shared.cache_shape import CacheMismatchError, extend_with_empty, find_flaw


def _merge(wrapped: Wrapped, kind: Any, /, caches: list[Any]) -> Any:
    if flaw := find_flaw(caches):
        raise CacheMismatchError(flaw)
    if any(row.offset for row in caches):
        return wrapped([plain_row(row) for row in caches])
    windows = {row.max_size for row in caches if hasattr(row, "max_size")}
    if caches and len(windows) < 2 and all(row.keys is None for row in caches):
        return kind(*windows, [0] * len(caches))
    return wrapped(caches)


def plain_row(row: Any) -> Any:
    """A row with no arrays if it has no tokens, and otherwise just its window, oldest first."""
    if row.keys is None or (row.offset and type(row) is not caches.RotatingKVCache):
        return row
    plain = copy.copy(row)
    if row.offset == 0:
        plain.keys = plain.values = None
    else:
        plain._idx = min(row.offset, row.max_size)
        plain.keys = row._temporal_order(row.keys)[..., -plain._idx :, :]
        plain.values = row._temporal_order(row.values)[..., -plain._idx :, :]
    return plain


def _extract(wrapped: Wrapped, batch: Any, /, idx: int) -> Any:
    if batch.keys is not None:
        return wrapped(idx)
    windowed = isinstance(batch, caches.BatchRotatingKVCache)
    return caches.RotatingKVCache(batch.max_size) if windowed else caches.KVCache()


def _extract_wrapped_row(wrapped: Wrapped, batch: Any, /, idx: int) -> Any:
    """Padding goes negative once the window has moved past it, and then cuts the row short."""
    padding = batch.left_padding
    batch.left_padding = mx.maximum(padding, 0)
    try:
        return wrapped(idx)
    finally:
        batch.left_padding = padding


def _row_count(states: Any) -> int:
    known = (*states.cache, states.left_padding, states.lengths)
    return next((array.shape[0] for array in known if array is not None), 1)


def _merge_states(wrapped: Wrapped, kind: Any, /, caches: list[Any]) -> Any:
    if any(state is not None for row in caches for state in row.cache):
        return wrapped(caches)
    # The padding is all that tells how many rows an empty batch has.
    return kind(len(caches[0].cache), left_padding=[0] * len(caches))


def _filter_states(wrapped: Wrapped, states: Any, /, batch_indices: Any) -> None:
    padding = states.left_padding
    wrapped(batch_indices)
    if padding is not None:
        states.left_padding = padding[batch_indices]


def _extend_states(wrapped: Wrapped, states: Any, /, other: Any) -> None:
    sides = [(side, _row_count(side)) for side in (states, other)]
    for (side, rows), (opposite, _) in zip(sides, sides[::-1], strict=True):
        side.cache = [
            mx.zeros((rows, *like.shape[1:]), like.dtype)
            if own is None and like is not None
            else own
            for own, like in zip(side.cache, opposite.cache, strict=True)
        ]
    paddings = [
        mx.zeros(rows, mx.int32) if side.left_padding is None else side.left_padding
        for side, rows in sides
    ]
    padded = states.left_padding is not None or other.left_padding is not None
    if any(state is not None for state in states.cache):
        wrapped(other)
    if padded or states.empty():
        states.left_padding = mx.concatenate(paddings)


def _extract_states(wrapped: Wrapped, states: Any, /, idx: int) -> Any:
    if all(state is None for state in states.cache):
        return caches.ArraysCache(len(states.cache))
    return wrapped(idx)


def _mask_states(wrapped: Wrapped, states: Any, /, N: int) -> Any:  # noqa: N803
    """With left padding set, right padding was fed into the recurrent state."""
    mask = wrapped(N)
    if states.left_padding is not None and states.lengths is not None:
        mask = mask & (mx.arange(N) < states.lengths[:, None])
    return mask


WRAPS = (
    *(
        wrap
        for batch in (f"{CACHE}:BatchKVCache", f"{CACHE}:BatchRotatingKVCache")
        for wrap in (
            Wrap(f"{batch}.merge", _merge, parameters=("caches",)),
            Wrap(f"{batch}.extend", extend_with_empty, parameters=("other",), versions="<0.32"),
            Wrap(f"{batch}.extract", _extract, parameters=("idx",)),
        )
    ),
    Wrap(f"{CACHE}:BatchRotatingKVCache.extract", _extract_wrapped_row, versions=ONE_STAGE),
    Wrap(f"{CACHE}:ArraysCache.merge", _merge_states, versions="<0.31.3"),
    Wrap(f"{CACHE}:ArraysCache.filter", _filter_states, versions="<0.31.3"),
    Wrap(f"{CACHE}:ArraysCache.extend", _extend_states, versions="<0.31.3"),
    Wrap(f"{CACHE}:ArraysCache.extract", _extract_states, parameters=("idx",)),
    Wrap(f"{CACHE}:ArraysCache.make_mask", _mask_states, versions="<0.32"),
)
