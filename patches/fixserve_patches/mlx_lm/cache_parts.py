"""Splits a prompt cache into what can be trimmed and what cannot, and joins it again."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from fixserve_patches.checkpoints.store import Saved
from fixserve_patches.mlx_lm.cache_rows import plain_row
from fixserve_patches.mlx_lm.upstream import Cache, caches, mx
from fixserve_patches.mlx_shared.cache_shape import layers_of


def always_trims(layer: Any) -> bool:
    return type(layer) in (caches.KVCache, caches.QuantizedKVCache, caches.BatchKVCache)


def needs_checkpoints(cache: Cache) -> bool:
    return not all(map(always_trims, layers_of(cache)))


def save_checkpoint(cache: Cache, row: int | None = None) -> Saved:
    """Copy the layers that cannot be trimmed, from a cache or from one `row` of a batch's."""
    layers = [layer for layer in layers_of(cache) if not always_trims(layer)]
    return _saved(_compact(_own_copy(layer, row)) for layer in layers)


def save_body(cache: Cache, row: int | None = None) -> Saved:
    return _saved(_own_copy(layer, row) for layer in layers_of(cache) if always_trims(layer))


def restore(blank: Cache, body: Saved, checkpoint: Saved, position: int) -> Cache:
    """A cache shaped like `blank` that has read exactly `position` tokens."""
    parts = {True: iter(body.state), False: iter(checkpoint.state)}

    def fill(layer: Any) -> Any:
        filled = copy.deepcopy(next(parts[always_trims(layer)]))
        if always_trims(layer) and filled.keys is not None:
            if filled.offset < position:
                raise ValueError("the body is shorter than the checkpoint")
            filled.trim(filled.offset - position)
        return filled

    return _map_layers(fill, blank)


def _map_layers(change: Callable[[Any], Any], cache: Iterable[Any]) -> Cache:
    return [
        caches.CacheList(*_map_layers(change, layer.caches))
        if isinstance(layer, caches.CacheList)
        else change(layer)
        for layer in cache
    ]


def _own_copy(layer: Any, row: int | None) -> Any:
    # Copying an array shares its memory until one side is written to.
    own = copy.deepcopy(layer) if row is None else layer.extract(row)
    vars(own).pop("_fixserve_history", None)
    return own


def _compact(layer: Any) -> Any:
    """A slice would keep the whole prefill buffer alive, unseen by the budget."""
    if type(layer) is caches.RotatingKVCache and layer.keys is not None and not layer.keep:
        layer = plain_row(layer)
        layer.keys, layer.values = mx.contiguous(layer.keys), mx.contiguous(layer.values)
    elif isinstance(layer, caches.ArraysCache):
        layer.cache = [state if state is None else mx.contiguous(state) for state in layer.cache]
    return layer


def _saved(layers: Iterable[Any]) -> Saved:
    state = list(layers)
    arrays = [array for layer in state for array in _arrays_in(list(vars(layer).values()))]
    mx.eval(arrays)
    return Saved(state, sum(array.nbytes for array in arrays))


def _arrays_in(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, mx.array) else []
