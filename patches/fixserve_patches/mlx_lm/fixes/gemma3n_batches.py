"""Gemma 3n's attention works on a batch's caches as it does on a single sequence's."""

from typing import Any

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.cache_shape import BeforeUpdate
from fixserve_patches.features.upstream import Namespace, Wrapped

ID = "mlx-lm.gemma3n-batches"

_ATTENTION = Namespace("mlx_lm.models.gemma3n:Gemma3nAttention")


def _attend(
    wrapped: Wrapped[object], layer: Any, /, x: Any, mask: Any = None, cache: Any = None
) -> object:
    if cache is None:
        return wrapped(x, mask, cache)
    view: Any = BeforeUpdate(cache)
    if layer.is_kv_shared_layer:
        view.state = cache.state[:2]
        # These layers read the offset after the update. Each token gets what it does when alone.
        view.offset = view.offset - (x.shape[1] - 1)
    return wrapped(x, mask, view)


FIX = Fix(
    id=ID,
    symptom="Gemma 3n fails every request that has no seed.",
    remedy="Gives its shared layers just the keys and values, and each row its own position.",
    affects="<0.32",
    wraps=(_ATTENTION.wrap("__call__", _attend, "x mask cache"),),
)
