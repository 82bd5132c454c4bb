"""Gemma 3n's attention works on a batch's caches as it does on a single sequence's."""

from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm.upstream import Wrapped
from fixserve_patches.mlx_shared.cache_shape import BeforeUpdate

ID = "mlx-lm.gemma3n-batches"


def _attend(wrapped: Wrapped, layer: Any, /, x: Any, mask: Any = None, cache: Any = None) -> Any:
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
    wraps=(
        Wrap(
            "mlx_lm.models.gemma3n:Gemma3nAttention.__call__",
            _attend,
            parameters=("x", "mask", "cache"),
        ),
    ),
)
