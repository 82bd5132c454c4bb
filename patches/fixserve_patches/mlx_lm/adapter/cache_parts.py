"""Splits a prompt cache into what can be trimmed and what cannot, and joins it again."""

import copy
from collections.abc import Iterable
from typing import Any

from fixserve_patches.mlx.adapter.cache_shape import layers_of
from fixserve_patches.mlx.adapter.core import Cache, mx
from fixserve_patches.mlx.cache_arrays import arrays_in, unpin
from fixserve_patches.mlx_lm.adapter.cache_rows import plain_row
from fixserve_patches.mlx_lm.adapter.upstream import caches
from fixserve_patches.shared.checkpoints.store import Saved


def always_trims(layer: Any) -> bool:
    return type(layer) in (caches.KVCache, caches.QuantizedKVCache, caches.BatchKVCache)


def needs_checkpoints(cache: Cache) -> bool:
    return not all(map(always_trims, layers_of(cache)))


def is_quantised(cache: Cache) -> bool:
    return any(isinstance(layer, caches.QuantizedKVCache) for layer in layers_of(cache))


def can_be_read_in_parts(cache: Cache) -> bool:
    """Return False if a chunked cache drops rows that it needs, as it does bare before 0.32."""
    if not any(type(layer) is caches.ChunkedKVCache for layer in layers_of(cache)):
        return True
    trial, row = caches.ChunkedKVCache(2), mx.zeros((1, 1, 1, 1))
    trial.update_and_fetch(row, row)
    trial.maybe_trim_front()
    return not trial.start_position


def save_checkpoint(cache: Cache, row: int | None = None) -> Saved:
    """Copy the layers that cannot be trimmed, from a cache or from one `row` of a batch's."""
    layers = [layer for layer in layers_of(cache) if not always_trims(layer)]
    return _saved(cache, (_compact(_own_copy(layer, row)) for layer in layers))


def save_body(cache: Cache, row: int | None = None) -> Saved:
    layers = filter(always_trims, layers_of(cache))
    return _saved(cache, (_own_copy(layer, row) for layer in layers))


def restore(blank: Cache, body: Saved, checkpoint: Saved, position: int) -> Cache:
    """A cache shaped like `blank` that has read exactly `position` tokens."""
    parts = {True: iter(body.state), False: iter(checkpoint.state)}

    def fill(layer: Any) -> Any:
        if isinstance(layer, caches.CacheList):
            return caches.CacheList(*[fill(part) for part in layer.caches])
        filled = copy.deepcopy(next(parts[always_trims(layer)]))
        if always_trims(layer) and filled.keys is not None:
            if filled.offset < position:
                raise ValueError("the body is shorter than the checkpoint")
            filled.trim(filled.offset - position)
        return filled

    return [fill(layer) for layer in blank]  # map() would take a missing part for the end


def _own_copy(layer: Any, row: int | None) -> Any:
    # Copying an array shares its memory until one side is written to.
    own = copy.deepcopy(layer) if row is None else layer.extract(row)
    vars(own).pop("_fixserve_history", None)
    return own


def _compact(layer: Any) -> Any:
    """A slice would keep the whole prefill buffer alive, unseen by the budget."""
    if type(layer) is caches.RotatingKVCache and layer.keys is not None and not layer.keep:
        layer = plain_row(layer)
    unpin(layer)
    return layer


def _saved(cache: Cache, layers: Iterable[Any]) -> Saved:
    state = list(layers)
    arrays = arrays_in(state)
    mx.eval(arrays)
    # Rows that were read before the cache was quantised cannot be had back from it.
    return Saved(state, sum(array.nbytes for array in arrays), is_quantised(cache))
