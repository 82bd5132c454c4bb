"""With --kv-bits, Gemma and other sliding-window models fail every request.

Tries each layer without computing, and quantises those that the model can read so.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Proceed, attached, set_note
from fixserve_patches.mlx.adapter.core import Cache, Model, mx
from fixserve_patches.mlx_lm.adapter import generation
from fixserve_patches.mlx_lm.adapter.upstream import GENERATE, new_cache

FIX = ModuleFix(__name__)

_KEEP_PLAIN = "_fixserve_keep_plain"
_DEFAULT_GROUP_SIZE = 64


def _runs_quantised(model: Model, indices: list[int], settings: tuple[int, int]) -> bool:
    """MLX is lazy, so this finds what would raise and computes nothing."""
    cache, tokens = new_cache(model), mx.zeros((1, 2), mx.int32)
    try:
        model(tokens, cache=cache)
        for index in indices:
            cache[index] = cache[index].to_quantized(*settings)
        model(tokens, cache=cache)
        model(tokens[:, :1], cache=cache)
    except Exception:
        return False
    return True


def _unfit_layers(model: Model, settings: tuple[int, int]) -> list[bool]:
    """Sliding windows are unfit, and so are rows that other layers or attention sinks read."""
    known = attached(model, "unfit_layers", dict[tuple[int, int], list[bool]])
    if settings not in known:
        cache = new_cache(model)
        offered = [index for index, layer in enumerate(cache) if hasattr(layer, "to_quantized")]
        fit = offered
        if not _runs_quantised(model, offered, settings):
            fit = [index for index in offered if _runs_quantised(model, [index], settings)]
        known[settings] = [index in offered and index not in fit for index in range(len(cache))]
    return list(known[settings])


@FIX.before(*generation.ALONE)
def _generate(model: Model, draft_model: Model | None = None, **options: Any) -> Changes:
    if options.get("kv_bits") is None:
        return None
    models, cache = [m for m in (model, draft_model) if m is not None], options.get("prompt_cache")
    settings = (options.get("kv_group_size", _DEFAULT_GROUP_SIZE), options["kv_bits"])
    unfit = [is_unfit for each in models for is_unfit in _unfit_layers(each, settings)]
    note = f"{sum(unfit)} of {len(unfit)} caches stay unquantised, as the model fails on them."
    set_note(FIX.id, note if any(unfit) else "")
    if any(unfit):
        cache = new_cache(*models, max_size=options.get("max_kv_size")) if cache is None else cache
        for layer, is_unfit in zip(cache, unfit, strict=False):
            vars(layer)[_KEEP_PLAIN] = is_unfit
    return {"prompt_cache": cache}


@FIX.around(GENERATE.function("maybe_quantize_kv_cache", "prompt_cache"))
def _quantise(proceed: Proceed[None], /, prompt_cache: Cache, kv_bits: object = True) -> None:
    if kv_bits is None:  # as on every step of most requests
        return
    fit = {at: c for at, c in enumerate(prompt_cache) if not getattr(c, _KEEP_PLAIN, False)}
    proceed(prompt_cache=(layers := list(fit.values())))
    for index, layer in zip(fit, layers, strict=True):
        prompt_cache[index] = layer
