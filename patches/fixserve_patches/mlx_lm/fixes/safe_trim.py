"""After an edit, a model with chunked attention answers without part of its chunk.

Refuses a trim that would need dropped rows, or that a model's own cache class would have to make.
The prompt then starts from a checkpoint.
"""

from typing import Any

from fixserve import ModuleFix, Proceed, Scoped
from fixserve_patches.mlx.adapter.cache_shape import layers_of
from fixserve_patches.mlx.adapter.core import Cache
from fixserve_patches.mlx_lm.adapter import generation, store, upstream

FIX = ModuleFix(__name__)

_KNOWN_CLASSES = ("KVCache", "QuantizedKVCache", "RotatingKVCache", "ChunkedKVCache")
# The classes of a model's own code live here. A host answers for the classes that it adds.
_MODEL_MODULES = ("mlx_lm.models.", "custom_model")
# While the store is searched, this collects the lengths of the trims that were refused.
_refused_trims = Scoped[list[int]]()


def _needs_dropped_rows(layer: Any, count: int) -> bool:
    """Return whether a layer would lack rows after a trim of `count` tokens.

    Chunked attention needs every row from the start of the chunk that it is in.
    """
    first_row = getattr(layer, "start_position", 0)
    if not first_row:
        return False
    position = layer.offset - count
    chunk_size = getattr(layer, "chunk_size", position + 1)
    chunk_start = position - position % chunk_size
    return bool(first_row > chunk_start)


def _is_unknown(layer: object) -> bool:
    """Return whether nothing tells what a layer's class has dropped, or keeps beside its rows."""
    kind = type(layer)
    if kind.__module__ == upstream.CACHE.path:
        return kind.__name__ not in _KNOWN_CLASSES
    return kind.__module__.startswith(_MODEL_MODULES)


@FIX.around(generation.trimming)
def _refuse_unsafe_trim(proceed: Proceed[int], /, cache: Cache, num_tokens: int) -> int:
    if num_tokens <= 0:
        return proceed()
    layers = list(layers_of(cache))
    lacks_rows = any(_needs_dropped_rows(layer, num_tokens) for layer in layers)
    refused_trims = _refused_trims.get()
    if refused_trims is None:  # this is no search of the store
        return 0 if lacks_rows else proceed()
    if lacks_rows or any(_is_unknown(layer) for layer in layers):
        refused_trims.append(num_tokens)
        return 0
    return proceed()


@FIX.at(store.searching)
def _miss_after_a_refusal(entry: store.Entry, search: store.Search, tokens: list[int]) -> None:
    """Give up a cache whose trim was refused, since the store does not check how much it got."""
    with _refused_trims.set([]) as refused_trims:
        search(tokens)
    if refused_trims:
        FIX.record("repaired", "passed over a cache that cannot be trimmed that far")
        entry.miss()
