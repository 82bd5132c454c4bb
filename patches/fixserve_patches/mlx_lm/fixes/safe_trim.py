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

# Where the classes of a model's own code live. A host answers for the classes that it adds.
_MODEL_MODULES = ("mlx_lm.models.", "custom_model")
# While the store is searched: the lengths of the trims that were refused.
_refused = Scoped[list[int]]()


def _has_dropped(layer: Any, count: int) -> bool:
    """Chunked attention needs every row from the start of the chunk that it is in."""
    if not (first := getattr(layer, "start_position", 0)):
        return False
    position = layer.offset - count
    return bool(first > position - position % getattr(layer, "chunk_size", position + 1))


def _is_unknown(layer: object) -> bool:
    """Nothing tells what such a class has dropped, or keeps beside its rows."""
    kind = type(layer)
    if kind.__module__ == upstream.CACHE.path:
        return kind.__name__.removesuffix("KVCache") not in ("", "Quantized", "Rotating", "Chunked")
    return kind.__module__.startswith(_MODEL_MODULES)


@FIX.around(generation.trimming)
def _trim(proceed: Proceed[int], /, cache: Cache, num_tokens: int) -> int:
    refused, layers = _refused.get(), [*layers_of(cache)]
    is_unknown = refused is not None and any(map(_is_unknown, layers))
    if num_tokens > 0 and (is_unknown or any(_has_dropped(layer, num_tokens) for layer in layers)):
        if refused is not None:
            refused.append(num_tokens)
        return 0
    return proceed()


@FIX.at(store.searching)
def _search(entry: store.Entry, search: store.Search, tokens: list[int]) -> None:
    """The store does not look at how much was trimmed."""
    with _refused.set([]) as refused:
        search(tokens)
    if refused:
        FIX.record("repaired", "passed over a cache that cannot be trimmed that far")
        entry.miss()
