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
_LANGUAGE, _VISION = (Namespace(f"{_MODEL}.{name}", ONE_STAGE) for name in ("language", "vision"))


class _Unfilled:
    """The cache of a layer that reads another's keys. Upstream's cannot be filtered or joined."""

    offset = 0
    state = ()
    keys = None

    def filter(self, rows: object) -> None:
        """The model sets its offset before each use."""

    extend = filter


@FIX.before(_LANGUAGE.function("Attention.__call__"))
def _attend(layer: Any, /, x: object, mask: object = None, cache: object = None) -> Changes:
    moves = not layer.is_kv_shared_layer and isinstance(getattr(cache, "offset", 0), mx.array)
    return {"cache": BeforeUpdate(cache)} if moves else None


@FIX.after(generation.one_stage_prefill)
def _prefill(result: types.OneStageBatch, generator: types.BatchGenerator, /) -> None:
    if type(generator.model).__module__.startswith(f"{_MODEL}."):
        result.cache = [_Unfilled() if cache.keys is None else cache for cache in result.cache]


@FIX.around(_VISION.function("VisionModel.__call__"))
def _see(proceed: Proceed[Array], /, pixel_values: object) -> object:
    """Images of different sizes come as a list, which upstream tries to join."""
    if not isinstance(pixel_values, list):
        return proceed()
    images = (image[None] if image.ndim == 3 else image for image in map(mx.array, pixel_values))
    return mx.concatenate([proceed(pixel_values=image) for image in images], axis=1)


@FIX.before(_VISION.function("VisionTransformerModel.__call__"))
def _encode(hidden_states: object, positions: object, mask: Array) -> Changes:
    """A padding patch may attend to nothing, which gives NaN. It is zero, so it may see itself."""
    return {"mask": mx.where(mx.eye(mask.shape[-1], dtype=mx.bool_), 0, mask)}


def _fitted(target: Array, mask: Array, source: Array) -> Array:
    """Upstream fills the places of all rows in one run, and starts over when it runs out."""
    places = as_list((mask[..., 0] if mask.ndim == 3 else mask).sum(axis=-1))
    features, several = source.size // target.shape[-1], len(places) > 1
    by_row = several and source.ndim == 3 and len(source) == len(places)
    if by_row and features > sum(places) and max(places) <= source.shape[1]:  # as audio is padded
        source = mx.concatenate([source[row, :count] for row, count in enumerate(places)])
    elif features < sum(places) or (several and features > sum(places)):
        raise ValueError(
            f"The prompts have {sum(places)} image or audio tokens for {features} features. "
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
def _new_model(result: None, model: Any, /, config: Any) -> None:
    # A prefill in steps cuts neither the per-layer inputs, nor spares the unfilled caches.
    text = config.text_config
    model.no_chunked_prefill = bool(text.hidden_size_per_layer_input or text.num_kv_shared_layers)
