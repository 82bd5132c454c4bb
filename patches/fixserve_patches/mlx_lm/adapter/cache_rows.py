"""Puts cache rows into the form that upstream's merge, extend and extract handle rightly."""

import copy
from collections.abc import Callable
from typing import Any

from fixserve import Proceed, temporarily
from fixserve.seam import Step, Wrap
from fixserve.upstream import Attribute
from fixserve_patches.mlx.adapter import cache_shape
from fixserve_patches.mlx.adapter.core import Array, mx
from fixserve_patches.mlx_lm.adapter.generation import extracting_states
from fixserve_patches.mlx_lm.adapter.upstream import CACHE, ONE_STAGE, STAGED, caches

WRITE_POSITION = CACHE.seam(cache_shape.WRITE_POSITION)
PLAIN_ROWS = (WRITE_POSITION, CACHE.seam("RotatingKVCache._temporal_order"))
_ROWS, _WINDOW = CACHE / "BatchKVCache", CACHE / "BatchRotatingKVCache"
_STATES = CACHE / "ArraysCache"
# Gives the method that undoes the rotation of a batch's sliding window.
put_in_order: Attribute[Callable[[], None]] = _WINDOW.attribute("_temporal_order")


def _merge(proceed: Proceed[object], kind: Any, /, caches: list[Any]) -> object:
    if flaw := cache_shape.find_flaw(caches):
        raise cache_shape.CacheMismatchError(flaw)
    if any(row.offset for row in caches):
        return proceed(caches=[plain_row(row) for row in caches])
    windows = {row.max_size for row in caches if hasattr(row, "max_size")}
    if caches and len(windows) < 2 and all(row.keys is None for row in caches):
        return kind(*windows, [0] * len(caches))
    return proceed()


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


def _extract(proceed: Proceed[object], batch: Any, /) -> object:
    if batch.keys is not None:
        return proceed()
    windowed = isinstance(batch, caches.BatchRotatingKVCache)
    return caches.RotatingKVCache(batch.max_size) if windowed else caches.KVCache()


def _extract_wrapped_row(proceed: Proceed[object], batch: Any, /) -> object:
    """Padding goes negative once the window has moved past it, and then cuts the row short."""
    with temporarily(batch, "left_padding", mx.maximum(batch.left_padding, 0)):
        return _extract(proceed, batch)


def _row_count(states: Any) -> int:
    known = (*states.cache, states.left_padding, states.lengths)
    return next((array.shape[0] for array in known if array is not None), 1)


def _merge_states(proceed: Proceed[object], kind: Any, /, caches: list[Any]) -> object:
    if any(state is not None for row in caches for state in row.cache):
        return proceed()
    # The padding is all that tells how many rows an empty batch has.
    return kind(len(caches[0].cache), left_padding=[0] * len(caches))


def _filter_states(proceed: Proceed[object], states: Any, /, batch_indices: object) -> None:
    padding = states.left_padding
    proceed()
    if padding is not None:
        states.left_padding = padding[batch_indices]


def _extend_states(proceed: Proceed[object], states: Any, /, other: Any) -> None:
    sides = [(side, _row_count(side)) for side in (states, other)]
    for (side, rows), (opposite, _) in zip(sides, sides[::-1], strict=True):
        side.cache = list(side.cache)
        for index, like in enumerate(opposite.cache):
            if side.cache[index] is None and like is not None:
                side.cache[index] = mx.zeros((rows, *like.shape[1:]), like.dtype)
    paddings = [
        mx.zeros(rows, mx.int32) if side.left_padding is None else side.left_padding
        for side, rows in sides
    ]
    padded = states.left_padding is not None or other.left_padding is not None
    if any(state is not None for state in states.cache):
        proceed()
    if padded or states.empty():
        states.left_padding = mx.concatenate(paddings)


def _extract_states(proceed: Proceed[object], states: Any, /) -> object:
    is_empty = all(state is None for state in states.cache)
    return caches.ArraysCache(len(states.cache)) if is_empty else proceed()


def _mask_states(result: Array, states: Any, /, N: int) -> Array | None:
    """With left padding set, right padding was fed into the recurrent state."""
    has_both = states.left_padding is not None and states.lengths is not None
    return result & (mx.arange(N) < states.lengths[:, None]) if has_both else None


WRAPS: tuple[Wrap | Step, ...] = (
    *(batch.wrap("merge", _merge) for batch in (_ROWS, _WINDOW)),
    *(rows.on("<0.32").wrap("extend", cache_shape.extend_with_empty) for rows in (_ROWS, _WINDOW)),
    *(batch.wrap("extract", _extract) for batch in (_ROWS, _WINDOW.on(STAGED))),
    _WINDOW.on(ONE_STAGE).wrap("extract", _extract_wrapped_row),
    _STATES.on("<0.31.3").wrap("merge", _merge_states),
    _STATES.on("<0.31.3").wrap("filter", _filter_states),
    _STATES.on("<0.31.3").wrap("extend", _extend_states),
    _STATES.on("<0.32").wrap("make_mask", _mask_states),
    extracting_states(_extract_states),
)
