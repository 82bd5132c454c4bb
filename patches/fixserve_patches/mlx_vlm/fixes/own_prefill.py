"""Image requests that start together change each other's replies, as on Qwen3-VL.

Prefills prompts together only if their inputs line up, and never pads a recurrent model's. Each
step of a prefill gets the deepstack features of its own image tokens.
"""

from itertools import takewhile
from typing import Any

from fixserve import Changes, ModuleFix, Proceed, attached, temporarily
from fixserve_patches.mlx.adapter.cache_shape import holds_only_attention
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx_vlm.adapter import generation, types
from fixserve_patches.mlx_vlm.adapter.upstream import STAGED, new_cache

FIX = ModuleFix(__name__, affects=STAGED, seams=(*generation.INPUTS, generation.waiting))

_PROMPT, _INPUTS = 1, 3
_FEATURES, _PLACES = "deepstack_visual_embeds", "visual_pos_masks"


class _Deepstack(list[Any]):
    """For each of the first layers, a feature for each image token of one prompt.

    Upstream slices arrays as [batch, sequence], and passes a list on whole. The mask beside it
    holds each token's number in place of True, so that any slice of it finds its features.
    """


def _is_compact(inputs: dict[str, Any]) -> bool:
    """Whether it has features as [layers, image tokens, width]."""
    features, places = inputs.get(_FEATURES, ()), inputs.get(_PLACES)
    if places is None or type(features) not in (list, mx.array):
        return False
    is_dense = isinstance(features, mx.array) and features.shape[:2] == places.shape
    return not is_dense and all(layer.shape[:-1] == (places.sum().item(),) for layer in features)


def _packed(inputs: dict[str, Any] | None) -> dict[str, Any] | None:
    if not inputs or not _is_compact(inputs) or len(places := inputs[_PLACES]) > 1:
        return inputs
    numbers = mx.cumsum(places.astype(mx.int32), axis=1) * places
    return inputs | {_FEATURES: _Deepstack(inputs[_FEATURES]), _PLACES: numbers}


def _unpacked(inputs: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(features := inputs.get(_FEATURES), _Deepstack):
        return inputs
    rows = mx.array([number - 1 for number in inputs[_PLACES][0].tolist() if number], mx.int32)
    own = [layer[rows] for layer in features]
    return inputs | {_FEATURES: own, _PLACES: inputs[_PLACES] > 0}


@FIX.before(generation.inserting)
def _insert(prompt_kwargs: list[dict[str, Any] | None] | None = None) -> Changes:
    return {"prompt_kwargs": prompt_kwargs and list(map(_packed, prompt_kwargs))}


def _shape(name: str, value: Any, length: int) -> Any:
    """What two prompts must agree in. Of anything but arrays, all rows get the first one's."""
    if not isinstance(value, mx.array):
        return value if isinstance(value, (int, float, str, type(None))) else id(value)
    sizes = value.shape[1:] if name == "position_ids" and value.ndim == 3 else value.shape
    if sizes[:1] != (1,):  # upstream would keep just one row of it
        return id(value)
    return tuple(-1 if axis == 1 and size == length else size for axis, size in enumerate(sizes))


def _kind(generator: types.BatchGenerator, sequence: Any) -> Any:
    length, inputs = len(sequence[_PROMPT]), sequence[_INPUTS] or {}
    shapes = {n: _shape(n, value, length) for n, value in inputs.items() if not n.startswith("_")}
    if attached(generator, "pads", lambda: holds_only_attention(new_cache(generator.model))):
        return shapes
    # With a prompt cache, what is left of a prompt is not known yet.
    return shapes, length if getattr(generator, "apc_manager", None) is None else sequence[0]


@FIX.around(generation.advancing, generation.only_prefilling)
def _admit(proceed: Proceed[object], generator: types.BatchGenerator, /) -> object:
    usual = generator.prefill_batch_size
    if len(waiting := generation.waiting(generator)[:usual]) < 2:
        return proceed()
    first = _kind(generator, waiting[0])
    alike = len([*takewhile(lambda other: _kind(generator, other) == first, waiting)])
    with temporarily(generator, "prefill_batch_size", usual if alike == len(waiting) else alike):
        return proceed()


FIX.after(generation.choosing_inputs)(lambda result, /: _unpacked(result))
FIX.before(generation.ending_prefill)(lambda batch, /: generation.edit_inputs(batch, _unpacked))
