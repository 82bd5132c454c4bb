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
_ROWS = CACHE / "BatchKVCache"
_WINDOW = CACHE / "BatchRotatingKVCache"
_STATES = CACHE / "ArraysCache"
# Gives the method that undoes the rotation of a batch's sliding window.
put_in_order: Attribute[Callable[[], None]] = _WINDOW.attribute("_temporal_order")


def _merge(proceed: Proceed[object], kind: Any, /, caches: list[Any]) -> object:
    """Merge rows of attention into a batch, also if they have wrapped around or are empty."""
    flaw = cache_shape.find_flaw(caches)
    if flaw:
        raise cache_shape.CacheMismatchError(flaw)
    if any(row.offset for row in caches):
        return proceed(caches=[plain_row(row) for row in caches])
    window_sizes = {row.max_size for row in caches if hasattr(row, "max_size")}
    if caches and len(window_sizes) < 2 and all(row.keys is None for row in caches):
        left_padding = [0] * len(caches)
        return kind(*window_sizes, left_padding)
    return proceed()


def plain_row(row: Any) -> Any:
    """Return the row with no arrays if it is empty, or else with just its window, oldest first."""
    if row.keys is None or (row.offset and type(row) is not caches.RotatingKVCache):
        return row
    plain = copy.copy(row)
    if row.offset == 0:
        plain.keys = None
        plain.values = None
    else:
        plain._idx = min(row.offset, row.max_size)
        plain.keys = row._temporal_order(row.keys)[..., -plain._idx :, :]
        plain.values = row._temporal_order(row.values)[..., -plain._idx :, :]
    return plain


def _extract(proceed: Proceed[object], batch: Any, /) -> object:
    """Extract a row of attention, also from a batch that has read nothing yet."""
    if batch.keys is not None:
        return proceed()
    if isinstance(batch, caches.BatchRotatingKVCache):
        return caches.RotatingKVCache(batch.max_size)
    return caches.KVCache()


def _extract_wrapped_row(proceed: Proceed[object], batch: Any, /) -> object:
    """Extract a whole row of a sliding window."""
    # Padding goes negative once the window has moved past it, and then cuts the row short.
    with temporarily(batch, "left_padding", mx.maximum(batch.left_padding, 0)):
        return _extract(proceed, batch)


def _row_count(states: Any) -> int:
    """Return the number of rows in a batch of recurrent states."""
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
    """Join two batches of recurrent states, also if either has read nothing yet."""
    paddings = [_left_padding_of(states), _left_padding_of(other)]
    is_padded = states.left_padding is not None or other.left_padding is not None
    _fill_missing_states(states, like=other)
    _fill_missing_states(other, like=states)
    if any(state is not None for state in states.cache):
        proceed()
    if is_padded or states.empty():
        states.left_padding = mx.concatenate(paddings)


def _left_padding_of(states: Any) -> Any:
    if states.left_padding is None:
        return mx.zeros(_row_count(states), mx.int32)
    return states.left_padding


def _fill_missing_states(states: Any, like: Any) -> None:
    """Give a batch zeros for each state that only the other batch has."""
    rows = _row_count(states)
    states.cache = list(states.cache)
    for index, example in enumerate(like.cache):
        if states.cache[index] is None and example is not None:
            states.cache[index] = mx.zeros((rows, *example.shape[1:]), example.dtype)


def _extract_states(proceed: Proceed[object], states: Any, /) -> object:
    is_empty = all(state is None for state in states.cache)
    return caches.ArraysCache(len(states.cache)) if is_empty else proceed()


def _mask_states(result: Array, states: Any, /, N: int) -> Array | None:
    """Mask the right padding too. With left padding set, upstream feeds it into the state."""
    if states.left_padding is None or states.lengths is None:
        return None
    is_real: Array = mx.arange(N) < states.lengths[:, None]
    return result & is_real


WRAPS: tuple[Wrap | Step, ...] = (
    _ROWS.wrap("merge", _merge),
    _ROWS.on("<0.32").wrap("extend", cache_shape.extend_with_empty),
    _ROWS.wrap("extract", _extract),
    _WINDOW.wrap("merge", _merge),
    _WINDOW.on("<0.32").wrap("extend", cache_shape.extend_with_empty),
    _WINDOW.on(STAGED).wrap("extract", _extract),
    _WINDOW.on(ONE_STAGE).wrap("extract", _extract_wrapped_row),
    _STATES.on("<0.31.3").wrap("merge", _merge_states),
    _STATES.on("<0.31.3").wrap("filter", _filter_states),
    _STATES.on("<0.31.3").wrap("extend", _extend_states),
    _STATES.on("<0.32").wrap("make_mask", _mask_states),
    extracting_states(_extract_states),
)
