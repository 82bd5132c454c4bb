"""With --kv-bits, Gemma and other sliding-window models fail every request.

Tries each layer without computing, and quantises those that the model can read so.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Proceed, set_note
from fixserve_patches.mlx.adapter.core import Cache, Model, mx
from fixserve_patches.mlx_lm.adapter import generation
from fixserve_patches.mlx_lm.adapter.cache_parts import set_stays_unquantised, stays_unquantised
from fixserve_patches.mlx_lm.adapter.state import model_state
from fixserve_patches.mlx_lm.adapter.upstream import GENERATE, new_cache

FIX = ModuleFix(__name__)

_DEFAULT_GROUP_SIZE = 64

# The group size and the number of bits.
_Quantisation = tuple[int, int]


def _runs_quantised(model: Model, indices: list[int], quantisation: _Quantisation) -> bool:
    """Return whether the model runs once these layers of its cache are quantised.

    MLX is lazy, so this finds what would raise and computes nothing.
    """
    cache = new_cache(model)
    tokens = mx.zeros((1, 2), mx.int32)
    try:
        model(tokens, cache=cache)
        for index in indices:
            cache[index] = cache[index].to_quantized(*quantisation)
        model(tokens, cache=cache)
        model(tokens[:, :1], cache=cache)
    except Exception:
        return False
    return True


def _find_unquantisable_layers(model: Model, quantisation: _Quantisation) -> list[bool]:
    """Return for each layer whether upstream would quantise it, and the model would then fail.

    That holds for sliding windows, and for rows that other layers or attention sinks read.
    """
    cache = new_cache(model)
    offered = [index for index, layer in enumerate(cache) if hasattr(layer, "to_quantized")]
    failing = []
    if not _runs_quantised(model, offered, quantisation):
        failing = [index for index in offered if not _runs_quantised(model, [index], quantisation)]
    return [index in failing for index in range(len(cache))]


def _unquantisable_layers(model: Model, quantisation: _Quantisation) -> list[bool]:
    known = model_state(model).unquantisable_layers
    if quantisation not in known:
        known[quantisation] = _find_unquantisable_layers(model, quantisation)
    return known[quantisation]


@FIX.before(*generation.ALONE)
def _mark_layers(model: Model, draft_model: Model | None = None, **options: Any) -> Changes:
    """Mark the layers of the cache that have to stay unquantised."""
    if options.get("kv_bits") is None:
        return None
    models = [model] if draft_model is None else [model, draft_model]
    quantisation = (options.get("kv_group_size", _DEFAULT_GROUP_SIZE), options["kv_bits"])
    unquantisable: list[bool] = []
    for each in models:
        unquantisable += _unquantisable_layers(each, quantisation)

    cache = options.get("prompt_cache")
    count = unquantisable.count(True)
    if count == 0:
        set_note(FIX.id, "")
        return {"prompt_cache": cache}
    total = len(unquantisable)
    set_note(FIX.id, f"{count} of {total} caches stay unquantised, as the model fails on them.")
    if cache is None:
        cache = new_cache(*models, max_size=options.get("max_kv_size"))
    for layer, is_unquantisable in zip(cache, unquantisable, strict=False):
        set_stays_unquantised(layer, is_unquantisable)
    return {"prompt_cache": cache}


@FIX.around(GENERATE.function("maybe_quantize_kv_cache", "prompt_cache"))
def _quantise(proceed: Proceed[None], /, prompt_cache: Cache, kv_bits: object = True) -> None:
    """Show upstream only the layers that it may quantise, and put back what it makes of them."""
    if kv_bits is None:  # as on every step of most requests
        return
    indices = [index for index, layer in enumerate(prompt_cache) if not stays_unquantised(layer)]
    layers = [prompt_cache[index] for index in indices]
    proceed(prompt_cache=layers)
    for index, layer in zip(indices, layers, strict=True):
        prompt_cache[index] = layer
