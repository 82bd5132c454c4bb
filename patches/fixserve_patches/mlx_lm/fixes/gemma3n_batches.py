"""Gemma 3n fails every request that has no seed.

Gives its shared layers just the keys and values, and each row its own position.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Namespace
from fixserve_patches.features.mlx.adapter.cache_shape import BeforeUpdate
from fixserve_patches.features.mlx.adapter.core import Array

FIX = ModuleFix(__name__, affects="<0.32")

_ATTENTION = Namespace("mlx_lm.models.gemma3n:Gemma3nAttention")


@FIX.wrap(_ATTENTION, "__call__")
def _attend(layer: Any, /, x: Array, mask: object = None, cache: Any = None) -> Changes:
    if cache is None:
        return None
    view: Any = BeforeUpdate(cache)
    if layer.is_kv_shared_layer:
        view.state = cache.state[:2]
        # These layers read the offset after the update. Each token gets what it does when alone.
        view.offset = view.offset - (x.shape[1] - 1)
    return {"cache": view}
