"""A cache is never trimmed back to rows that it has dropped."""

import threading
from typing import Any

from fixserve import Fix, Wrap, record
from fixserve_patches.mlx_lm.upstream import CACHE, Cache, Wrapped, on_store
from fixserve_patches.mlx_shared.cache_shape import layers_of

ID = "mlx-lm.safe-trim"

# Where the classes of a model's own code live. A host answers for the classes that it adds.
_MODEL_MODULES = ("mlx_lm.models.", "custom_model")


class _Fetch(threading.local):
    running = False
    refused = False


_fetch = _Fetch()


def _has_dropped(layer: Any, count: int) -> bool:
    """Chunked attention needs every row from the start of the chunk that it is in."""
    if not (first := getattr(layer, "start_position", 0)):
        return False
    position = layer.offset - count
    return bool(first > position - position % getattr(layer, "chunk_size", position + 1))


def _is_unknown(layer: Any) -> bool:
    """Nothing tells what such a class has dropped, or keeps beside its rows."""
    kind = type(layer)
    if kind.__module__ == CACHE:
        return kind.__name__.removesuffix("KVCache") not in ("", "Quantized", "Rotating", "Chunked")
    return kind.__module__.startswith(_MODEL_MODULES)


def _trim(wrapped: Wrapped, _: None, /, cache: Cache, num_tokens: int) -> Any:
    if num_tokens > 0 and any(
        _has_dropped(layer, num_tokens) or (_fetch.running and _is_unknown(layer))
        for layer in layers_of(cache)
    ):
        _fetch.refused = True
        return 0
    return wrapped(cache, num_tokens)


def _fetch_nearest(wrapped: Wrapped, _: Any, /, model: Any, tokens: Any) -> Any:
    """The store does not look at how much was trimmed."""
    _fetch.running, _fetch.refused = True, False
    try:
        found = wrapped(model, tokens)
    finally:
        _fetch.running = False
    if not _fetch.refused:
        return found
    record(ID, "repaired", "passed over a cache that cannot be trimmed that far")
    return None, tokens


FIX = Fix(
    id=ID,
    symptom="After an edit, a model with chunked attention answers without part of its chunk.",
    remedy=(
        "Refuses a trim that would need dropped rows, or that a model's own cache class would "
        "have to make. The prompt then starts from a checkpoint."
    ),
    wraps=(
        Wrap(f"{CACHE}:trim_prompt_cache", _trim, parameters=("cache", "num_tokens")),
        *on_store("fetch_nearest_cache", _fetch_nearest),
    ),
)
