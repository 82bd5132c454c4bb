"""Gemma 3n's shared layers place each query too late, by the length of the step, even when cold.

Gives each query the position of its own token. On 0.4.3 it also masks a prompt by the sliding
window, which that release forgets.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Namespace, Proceed, Scoped
from fixserve.upstream import LazyModule
from fixserve_patches.mlx.adapter.cache_shape import BeforeUpdate
from fixserve_patches.mlx.adapter.core import Array
from fixserve_patches.mlx_vlm.adapter.upstream import ONE_STAGE

_GEMMA = Namespace("mlx_vlm.models.gemma3n.language")

FIX = ModuleFix(__name__, seams=(_GEMMA.on(ONE_STAGE).seam("create_attention_mask"),))

_gemma: Any = LazyModule(_GEMMA.path)
# The masks of the step that is being taken, by whether a layer's attention slides.
_masks = Scoped[dict[bool, object]]()


@FIX.before((_GEMMA / "Gemma3nAttention").function("__call__", "x mask cache"))
def _attend(layer: Any, /, x: Array, mask: object = None, cache: Any = None) -> Changes:
    """Show a layer the cache's offset from before this step, and the mask of its own kind."""
    if cache is None:
        return None
    view = BeforeUpdate(cache)
    if layer.is_kv_shared_layer:
        # The layer that owns this cache has already added the step's tokens to it.
        view.offset = view.offset - x.shape[1]
    masks = _masks.get()
    return {"cache": view, "mask": masks[layer.is_sliding] if masks else mask}


@FIX.around(
    (_GEMMA.on(ONE_STAGE) / "Gemma3Model").function("__call__", "inputs inputs_embeds mask cache")
)
def _make_masks(
    proceed: Proceed[Array],
    model: Any,
    /,
    inputs: Array | None = None,
    inputs_embeds: Array | None = None,
    mask: object = None,
    cache: Any = None,
) -> Array:
    """Make the masks of a step, of which the sliding one keeps to its window."""
    if mask is not None or cache is None:
        return proceed()
    step = inputs if inputs_embeds is None else inputs_embeds
    full = _gemma.create_attention_mask(step, cache[model.first_full_idx])
    sliding = _gemma.create_attention_mask(
        step, cache[model.first_sliding_idx], window_size=model.config.sliding_window
    )
    with _masks.set({False: full, True: sliding}):
        return proceed()
