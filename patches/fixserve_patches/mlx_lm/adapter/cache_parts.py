"""Splits a prompt cache into its body and a checkpoint, and joins them again.

The body is the layers that can be trimmed to any position, and a checkpoint is the others.
"""

import copy
from collections.abc import Iterable
from typing import Any

from fixserve_patches.mlx.adapter.cache_shape import layers_of
from fixserve_patches.mlx.adapter.core import Cache, mx
from fixserve_patches.mlx.cache_arrays import arrays_in, unpin
from fixserve_patches.mlx_lm.adapter.cache_rows import plain_row
from fixserve_patches.mlx_lm.adapter.history import remove_record
from fixserve_patches.mlx_lm.adapter.upstream import caches
from fixserve_patches.shared.checkpoints.store import Saved

# This lives on the layer itself, so that it goes with each copy of the cache.
_KEEP_PLAIN = "_fixserve_keep_plain"


def always_trims(layer: Any) -> bool:
    """Return whether a layer keeps all its rows, and so can be trimmed to any position."""
    return type(layer) in (caches.KVCache, caches.QuantizedKVCache, caches.BatchKVCache)


def needs_checkpoints(cache: Cache) -> bool:
    """Return whether any layer is one that cannot always be trimmed."""
    return not all(map(always_trims, layers_of(cache)))


def is_quantised(cache: Cache) -> bool:
    return any(isinstance(layer, caches.QuantizedKVCache) for layer in layers_of(cache))


def set_stays_unquantised(layer: Any, value: bool) -> None:
    """Note whether a layer has to stay unquantised when the rest of its cache is quantised."""
    setattr(layer, _KEEP_PLAIN, value)


def stays_unquantised(layer: Any) -> bool:
    return getattr(layer, _KEEP_PLAIN, False)


def can_be_read_in_parts(cache: Cache) -> bool:
    """Return False if a chunked cache drops rows that it needs, as it does bare before 0.32."""
    if not any(type(layer) is caches.ChunkedKVCache for layer in layers_of(cache)):
        return True
    trial = caches.ChunkedKVCache(2)
    row = mx.zeros((1, 1, 1, 1))
    trial.update_and_fetch(row, row)
    trial.maybe_trim_front()
    return not trial.start_position


def save_checkpoint(cache: Cache, row: int | None = None) -> Saved:
    """Copy the layers that cannot be trimmed, from a cache or from one `row` of a batch's."""
    layers = [layer for layer in layers_of(cache) if not always_trims(layer)]
    return _saved(cache, (_compact(_own_copy(layer, row)) for layer in layers))


def save_body(cache: Cache, row: int | None = None) -> Saved:
    """Copy the layers that can be trimmed, from a cache or from one `row` of a batch's."""
    layers = filter(always_trims, layers_of(cache))
    return _saved(cache, (_own_copy(layer, row) for layer in layers))


def restore(blank: Cache, body: Saved, checkpoint: Saved, position: int) -> Cache:
    """Return a cache shaped like `blank` that has read exactly `position` tokens."""
    body_layers = iter(body.state)
    checkpoint_layers = iter(checkpoint.state)

    def fill(layer: Any) -> Any:
        if isinstance(layer, caches.CacheList):
            return caches.CacheList(*[fill(part) for part in layer.caches])
        if not always_trims(layer):
            return copy.deepcopy(next(checkpoint_layers))
        filled = copy.deepcopy(next(body_layers))
        if filled.keys is not None:
            if filled.offset < position:
                raise ValueError("the body is shorter than the checkpoint")
            filled.trim(filled.offset - position)
        return filled

    return [fill(layer) for layer in blank]  # map() would take a missing part for the end


def drop_spare_rows(cache: Cache) -> None:
    """Copy each layer's tokens out of a buffer that a trim has left far larger than they need.

    The first step would otherwise copy all of the longer conversation that the cache came from,
    and keep that alive even if it has been evicted.
    """
    for layer in layers_of(cache):
        if type(layer) not in (caches.KVCache, caches.QuantizedKVCache) or not layer.offset:
            continue
        rows = arrays_in(layer.keys)[0].shape[-2]
        if rows - layer.offset > layer.step:
            layer.keys = _first_rows(layer.keys, layer.offset)
            layer.values = _first_rows(layer.values, layer.offset)
            unpin(layer)
            mx.eval(arrays_in(layer))


def _first_rows(buffer: Any, count: int) -> Any:
    """Return a slice of a buffer. A quantised one has three arrays."""
    if isinstance(buffer, mx.array):
        return buffer[..., :count, :]
    return tuple(part[..., :count, :] for part in buffer)


def _own_copy(layer: Any, row: int | None) -> Any:
    # Copying an array shares its memory until one side is written to.
    own = copy.deepcopy(layer) if row is None else layer.extract(row)
    remove_record(own)
    return own


def _compact(layer: Any) -> Any:
    """Return the layer with memory of its own, and no more than its window needs.

    A slice would keep the whole prefill buffer alive, unseen by the budget.
    """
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
