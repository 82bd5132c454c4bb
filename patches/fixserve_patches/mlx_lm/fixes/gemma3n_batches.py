"""Gemma 3n fails every request that has no seed, and its shared layers place queries too late.

Gives those layers just the keys and values, and each query the position of its own token.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Namespace
from fixserve_patches.mlx.adapter.cache_shape import BeforeUpdate
from fixserve_patches.mlx.adapter.core import Array

FIX = ModuleFix(__name__, affects="<0.32")

_ATTENTION = Namespace("mlx_lm.models.gemma3n:Gemma3nAttention")


@FIX.before(_ATTENTION.function("__call__"))
def _attend(layer: Any, /, x: Array, mask: object = None, cache: Any = None) -> Changes:
    if cache is None:
        return None
    view: Any = BeforeUpdate(cache)
    if layer.is_kv_shared_layer:
        view.state = cache.state[:2]
        # The layer that owns this cache has already added the step's tokens to it.
        view.offset = view.offset - x.shape[1]
    return {"cache": view}
