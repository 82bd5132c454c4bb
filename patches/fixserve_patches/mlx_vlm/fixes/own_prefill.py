"""Image requests that start together change each other's replies, as on Qwen3-VL.

Prefills prompts together only if their inputs line up, and never pads a recurrent model's. Each
step of a prefill gets the deepstack features of its own image tokens.
"""

from itertools import takewhile
from typing import Any

from fixserve import Changes, ModuleFix, Proceed, temporarily
from fixserve_patches.mlx.adapter.cache_shape import holds_only_attention
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx_vlm.adapter import generation, types
from fixserve_patches.mlx_vlm.adapter.upstream import STAGED, new_cache
from fixserve_patches.mlx_vlm.state import batch_state

FIX = ModuleFix(__name__, affects=STAGED, seams=(*generation.INPUTS, generation.waiting))

# The places in the tuple of a waiting sequence.
_UID = 0
_PROMPT = 1
_INPUTS = 3
_FEATURES = "deepstack_visual_embeds"
_IMAGE_MASK = "visual_pos_masks"


class _Deepstack(list[Any]):
    """For each of the first layers, a feature for each image token of one prompt.

    Upstream slices arrays as [batch, sequence], and passes a list on whole. The mask beside it
    holds each token's number in place of True, so that any slice of it finds its features.
    """


def _is_compact(inputs: dict[str, Any]) -> bool:
    """Return whether the inputs have deepstack features as [layers, image tokens, width]."""
    features = inputs.get(_FEATURES, ())
    mask = inputs.get(_IMAGE_MASK)
    if mask is None or type(features) not in (list, mx.array):
        return False
    if isinstance(features, mx.array) and features.shape[:2] == mask.shape:
        return False
    image_tokens = mask.sum().item()
    return all(layer.shape[:-1] == (image_tokens,) for layer in features)


def _packed(inputs: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return one prompt's inputs in a form whose deepstack features survive upstream's slicing."""
    if not inputs or not _is_compact(inputs):
        return inputs
    mask = inputs[_IMAGE_MASK]
    if len(mask) > 1:
        return inputs
    numbers = mx.where(mask, mx.cumsum(mask.astype(mx.int32), axis=1), 0)
    return inputs | {_FEATURES: _Deepstack(inputs[_FEATURES]), _IMAGE_MASK: numbers}


def _unpacked(inputs: dict[str, Any]) -> dict[str, Any]:
    """Return a slice of packed inputs as the model takes it, with the features of its tokens."""
    features = inputs.get(_FEATURES)
    if not isinstance(features, _Deepstack):
        return inputs
    numbers = inputs[_IMAGE_MASK]
    rows = mx.array([number - 1 for number in numbers[0].tolist() if number], mx.int32)
    return inputs | {_FEATURES: [layer[rows] for layer in features], _IMAGE_MASK: numbers > 0}


@FIX.before(generation.inserting)
def _pack_features(prompt_kwargs: list[dict[str, Any] | None] | None = None) -> Changes:
    return {"prompt_kwargs": prompt_kwargs and list(map(_packed, prompt_kwargs))}


@FIX.after(generation.choosing_inputs)
def _unpack_for_a_step(result: dict[str, Any], /) -> dict[str, Any]:
    return _unpacked(result)


@FIX.before(generation.ending_prefill)
def _unpack_for_the_last_step(batch: types.Batch, /) -> None:
    generation.edit_inputs(batch, _unpacked)


def _shape_of(name: str, value: Any, length: int) -> object:
    """Return what one input of two prompts must agree in, for them to be prefilled together."""
    if not isinstance(value, mx.array):  # all rows would get the first one's
        return value if isinstance(value, (int, float, str, type(None))) else id(value)
    sizes = list(value.shape)
    if name == "position_ids" and value.ndim == 3:
        del sizes[0]
    if sizes[:1] != [1]:  # upstream would keep just one row of it
        return id(value)
    if sizes[1:2] == [length]:  # upstream pads this axis
        sizes[1] = -1
    return sizes


def _prefill_key(generator: types.BatchGenerator, sequence: Any) -> object:
    """Return a key that is equal for the sequences that can be prefilled together."""
    length = len(sequence[_PROMPT])
    inputs = sequence[_INPUTS] or {}
    shapes = {
        name: _shape_of(name, value, length)
        for name, value in inputs.items()
        if not name.startswith("_")
    }
    if _can_pad(generator):
        return shapes
    if getattr(generator, "apc_manager", None) is None:
        return shapes, length
    # With a prompt cache, what is left of a prompt is not known yet.
    return shapes, sequence[_UID]


def _can_pad(generator: types.BatchGenerator) -> bool:
    state = batch_state(generator)
    if state.can_pad is None:
        state.can_pad = holds_only_attention(new_cache(generator.model))
    return state.can_pad


@FIX.around(generation.advancing, generation.only_prefilling)
def _admit_alike(proceed: Proceed[object], generator: types.BatchGenerator, /) -> object:
    """Start a prefill with only those of the first waiting prompts whose inputs line up."""
    usual = generator.prefill_batch_size
    waiting = generation.waiting(generator)[:usual]
    if len(waiting) < 2:
        return proceed()
    key = _prefill_key(generator, waiting[0])
    alike = list(takewhile(lambda other: _prefill_key(generator, other) == key, waiting))
    size = usual if len(alike) == len(waiting) else len(alike)
    with temporarily(generator, "prefill_batch_size", size):
        return proceed()
