"""Gemma 4 gives each row of a batch its own images and its own positions."""

from typing import Any

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.cache_shape import BeforeUpdate
from fixserve_patches.features.mlx.adapter.core import Array, as_list, mx
from fixserve_patches.features.upstream import Namespace, Wrapped
from fixserve_patches.mlx_vlm.adapter.generation import one_stage_prefill
from fixserve_patches.mlx_vlm.adapter.types import BatchGenerator, OneStageBatch
from fixserve_patches.mlx_vlm.adapter.upstream import ONE_STAGE, REPORT

ID = "mlx-vlm.gemma4-rows"

_MODEL = "mlx_vlm.models.gemma4"
_TOP = Namespace(f"{_MODEL}.gemma4")
_LANGUAGE, _VISION = (Namespace(f"{_MODEL}.{name}", ONE_STAGE) for name in ("language", "vision"))


class _Unfilled:
    """The cache of a layer that reads another's keys. Upstream's cannot be filtered or joined."""

    offset = 0
    state = ()
    keys = None

    def filter(self, rows: Any) -> None:
        """The model sets its offset before each use."""

    def extend(self, other: Any) -> None:
        """As for `filter`."""


def _attend(
    wrapped: Wrapped[object],
    layer: Any,
    /,
    x: object,
    mask: object = None,
    cache: object = None,
    *args: object,
    **kw: object,
) -> object:
    if not layer.is_kv_shared_layer and isinstance(getattr(cache, "offset", 0), mx.array):
        cache = BeforeUpdate(cache)
    return wrapped(x, mask, cache, *args, **kw)


def _prefill(
    wrapped: Wrapped[OneStageBatch], generator: BatchGenerator, /, *args: object, **kwargs: object
) -> object:
    batch = wrapped(*args, **kwargs)
    if type(generator.model).__module__.startswith(f"{_MODEL}."):
        batch.cache = [_Unfilled() if cache.keys is None else cache for cache in batch.cache]
    return batch


def _see(wrapped: Wrapped[Any], _: object, /, pixel_values: object) -> object:
    """Images of different sizes come as a list, which upstream tries to join."""
    if not isinstance(pixel_values, list):
        return wrapped(pixel_values)
    images = (mx.array(image) for image in pixel_values)
    return mx.concatenate([wrapped(i[None] if i.ndim == 3 else i) for i in images], axis=1)


def _encode(
    wrapped: Wrapped[object], _: object, /, hidden_states: object, positions: Array, mask: Array
) -> object:
    """A padding patch may attend to nothing, which gives NaN. It is zero, so it may see itself."""
    return wrapped(
        hidden_states, positions, mx.where(mx.eye(mask.shape[-1], dtype=mx.bool_), 0, mask)
    )


def _scatter(
    wrapped: Wrapped[object], _: None, /, target: Array, mask: Array, source: Array, **kw: object
) -> object:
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
    return wrapped(target, mask, source, **kw)


def _new_model(wrapped: Wrapped[object], model: Any, /, config: Any) -> None:
    wrapped(config)
    # A prefill in steps cuts neither the per-layer inputs, nor spares the unfilled caches.
    text = config.text_config
    model.no_chunked_prefill = bool(text.hidden_size_per_layer_input or text.num_kv_shared_layers)


FIX = Fix(
    id=ID,
    symptom="In a batch, Gemma 4 can give a row another's image, and before 0.5 a wrong position.",
    remedy=(
        "Takes positions from the offset before the update, encodes images of different sizes "
        "one by one, and refuses features that do not match their row's placeholders."
    ),
    links=(REPORT,),
    wraps=(
        _TOP.on("<0.8").wrap("masked_scatter", _scatter),
        _TOP.on(">=0.8").wrap("masked_scatter_mlx", _scatter),
        _TOP.on(ONE_STAGE).wrap("Model.__init__", _new_model, "config"),
        _LANGUAGE.wrap("Attention.__call__", _attend, "x mask cache"),
        _VISION.wrap("VisionModel.__call__", _see, "pixel_values"),
        _VISION.wrap("VisionTransformerModel.__call__", _encode, "mask"),
        one_stage_prefill(_prefill),
    ),
)
