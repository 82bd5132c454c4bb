"""In a batch, Gemma 4 can give a row another's image, and before 0.5 a wrong position.

Takes positions from the offset before the update, encodes images of different sizes one by one, and
refuses features that do not match their row's placeholders.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Namespace, Proceed
from fixserve_patches.mlx.adapter.cache_shape import BeforeUpdate
from fixserve_patches.mlx.adapter.core import Array, as_list, mx
from fixserve_patches.mlx_vlm.adapter import generation, types
from fixserve_patches.mlx_vlm.adapter.upstream import ONE_STAGE, REPORT

FIX = ModuleFix(__name__, links=(REPORT,))

_MODEL = "mlx_vlm.models.gemma4"
_TOP = Namespace(f"{_MODEL}.gemma4")
_LANGUAGE = Namespace(f"{_MODEL}.language", ONE_STAGE)
_VISION = Namespace(f"{_MODEL}.vision", ONE_STAGE)


class _Unfilled:
    """The cache of a layer that reads another's keys. Upstream's cannot be filtered or joined."""

    offset = 0
    state = ()
    keys = None

    def filter(self, rows: object) -> None:
        """Do nothing, since the model sets the offset before each use."""

    def extend(self, other: object) -> None:
        """Do nothing, for the same reason."""


@FIX.before(_LANGUAGE.function("Attention.__call__"))
def _attend(layer: Any, /, x: object, mask: object = None, cache: object = None) -> Changes:
    """Show a layer a batch's offsets from before its update, which changes them in place."""
    is_a_batch = isinstance(getattr(cache, "offset", 0), mx.array)
    return {"cache": BeforeUpdate(cache)} if is_a_batch and not layer.is_kv_shared_layer else None


@FIX.after(generation.one_stage_prefill)
def _replace_unfilled_caches(
    result: types.OneStageBatch, generator: types.BatchGenerator, /
) -> None:
    if type(generator.model).__module__.startswith(f"{_MODEL}."):
        result.cache = [_Unfilled() if cache.keys is None else cache for cache in result.cache]


@FIX.around(_VISION.function("VisionModel.__call__"))
def _encode_each_image(proceed: Proceed[Array], /, pixel_values: object) -> object:
    """Encode images of different sizes one by one. Upstream tries to join them first."""
    if not isinstance(pixel_values, list):
        return proceed()
    images = (image[None] if image.ndim == 3 else image for image in map(mx.array, pixel_values))
    return mx.concatenate([proceed(pixel_values=image) for image in images], axis=1)


@FIX.before(_VISION.function("VisionTransformerModel.__call__"))
def _unmask_padding(hidden_states: object, positions: object, mask: Array) -> Changes:
    """Let each patch attend to itself. A padding patch, which is zero, would otherwise give NaN."""
    return {"mask": mx.where(mx.eye(mask.shape[-1], dtype=mx.bool_), 0, mask)}


def _fitted(target: Array, mask: Array, source: Array) -> Array:
    """Return `source` with one feature for each placeholder in `mask`, or raise ValueError.

    Upstream fills the placeholders of all rows in one run, and starts over when it runs out.
    """
    token_mask = mask[..., 0] if mask.ndim == 3 else mask
    counts = as_list(token_mask.sum(axis=-1))
    placeholders = sum(counts)
    features = source.size // target.shape[-1]
    # A single row leaves its spare features unused. In a batch they would go to the next row.
    spills_over = len(counts) > 1 and features > placeholders
    has_a_row_each = source.ndim == 3 and len(source) == len(counts)
    if spills_over and has_a_row_each and max(counts) <= source.shape[1]:  # as audio is padded
        return mx.concatenate([source[row, :count] for row, count in enumerate(counts)])
    if spills_over or features < placeholders:
        raise ValueError(
            f"The prompts have {placeholders} image or audio tokens for {features} features. "
            "Give each prompt as many placeholders as it has images."
        )
    return source


@FIX.before(_TOP.on("<0.8").function("masked_scatter"))
def _scatter(input_tensor: Array, mask: Array, source: Array) -> Changes:
    return {"source": _fitted(input_tensor, mask, source)}


@FIX.before(_TOP.on(">=0.8").function("masked_scatter_mlx"))
def _scatter_mlx(embeddings: Array, token_mask: Array, features: Array) -> Changes:
    return {"features": _fitted(embeddings, token_mask, features)}


@FIX.after(_TOP.on(ONE_STAGE).function("Model.__init__"))
def _prefill_in_one_step(result: None, model: Any, /, config: Any) -> None:
    # A prefill in steps cuts neither the per-layer inputs, nor spares the unfilled caches.
    text = config.text_config
    model.no_chunked_prefill = bool(text.hidden_size_per_layer_input or text.num_kv_shared_layers)
