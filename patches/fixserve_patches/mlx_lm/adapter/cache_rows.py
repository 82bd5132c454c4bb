"""Puts cache rows into the form that upstream's merge, extend and extract handle rightly."""

import copy
from typing import Any

from fixserve.seam import Step, Wrap
from fixserve_patches.features.mlx.adapter import cache_shape
from fixserve_patches.features.mlx.adapter.core import mx
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter.generation import extracting_states
from fixserve_patches.mlx_lm.adapter.upstream import CACHE, ONE_STAGE, STAGED, caches

WRITE_POSITION = CACHE.seam(cache_shape.WRITE_POSITION)
PLAIN_ROWS = (WRITE_POSITION, CACHE.seam("RotatingKVCache._temporal_order"))
_ROWS, _WINDOW = CACHE / "BatchKVCache", CACHE / "BatchRotatingKVCache"
_STATES = CACHE / "ArraysCache"
WINDOW_ORDER = _WINDOW.seams("_temporal_order")


def put_in_order(window: Any) -> None:
    """Undoes the rotation of a batch's sliding window."""
    window._temporal_order()


def _merge(wrapped: Wrapped[object], kind: Any, /, caches: list[Any]) -> object:
    if flaw := cache_shape.find_flaw(caches):
        raise cache_shape.CacheMismatchError(flaw)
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


def _extract(wrapped: Wrapped[object], batch: Any, /, idx: int) -> object:
    if batch.keys is not None:
        return wrapped(idx)
    windowed = isinstance(batch, caches.BatchRotatingKVCache)
    return caches.RotatingKVCache(batch.max_size) if windowed else caches.KVCache()


def _extract_wrapped_row(wrapped: Wrapped[object], batch: Any, /, idx: int) -> object:
    """Padding goes negative once the window has moved past it, and then cuts the row short."""
    padding = batch.left_padding
    batch.left_padding = mx.maximum(padding, 0)
    try:
        return _extract(wrapped, batch, idx)
    finally:
        batch.left_padding = padding


def _row_count(states: Any) -> int:
    known = (*states.cache, states.left_padding, states.lengths)
    return next((array.shape[0] for array in known if array is not None), 1)


def _merge_states(wrapped: Wrapped[object], kind: Any, /, caches: list[Any]) -> object:
    if any(state is not None for row in caches for state in row.cache):
        return wrapped(caches)
    # The padding is all that tells how many rows an empty batch has.
    return kind(len(caches[0].cache), left_padding=[0] * len(caches))


def _filter_states(wrapped: Wrapped[object], states: Any, /, batch_indices: object) -> None:
    padding = states.left_padding
    wrapped(batch_indices)
    if padding is not None:
        states.left_padding = padding[batch_indices]


def _extend_states(wrapped: Wrapped[object], states: Any, /, other: Any) -> None:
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


def _extract_states(wrapped: Wrapped[object], states: Any, /, idx: int) -> object:
    if all(state is None for state in states.cache):
        return caches.ArraysCache(len(states.cache))
    return wrapped(idx)


def _mask_states(wrapped: Wrapped[object], states: Any, /, N: int) -> object:
    """With left padding set, right padding was fed into the recurrent state."""
    mask = wrapped(N)
    if states.left_padding is not None and states.lengths is not None:
        mask = mask & (mx.arange(N) < states.lengths[:, None])
    return mask


WRAPS: tuple[Wrap | Step, ...] = (
    *(batch.wrap("merge", _merge, "caches") for batch in (_ROWS, _WINDOW)),
    _ROWS.on("<0.32").wrap("extend", cache_shape.extend_with_empty, "other"),
    _WINDOW.on("<0.32").wrap("extend", cache_shape.extend_with_empty, "other"),
    _ROWS.wrap("extract", _extract, "idx"),
    _WINDOW.on(STAGED).wrap("extract", _extract, "idx"),
    _WINDOW.on(ONE_STAGE).wrap("extract", _extract_wrapped_row, "idx"),
    _STATES.on("<0.31.3").wrap("merge", _merge_states),
    _STATES.on("<0.31.3").wrap("filter", _filter_states),
    _STATES.on("<0.31.3").wrap("extend", _extend_states),
    _STATES.on("<0.32").wrap("make_mask", _mask_states),
    extracting_states(_extract_states),
)
