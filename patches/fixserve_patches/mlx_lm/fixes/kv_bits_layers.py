"""`kv_bits` quantises the layers that can take it, and leaves the others as they are."""

from typing import Any

from fixserve import Fix
from fixserve.events import set_note
from fixserve_patches.features.mlx.adapter.core import Cache, Model, mx
from fixserve_patches.features.upstream import Wrapped, attached
from fixserve_patches.mlx_lm.adapter.generation import alone
from fixserve_patches.mlx_lm.adapter.upstream import GENERATE, new_cache

ID = "mlx-lm.kv-bits-layers"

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


def _generate(
    wrapped: Wrapped[object], _: None, /, prompt: object, model: object, *args: object, **kw: Any
) -> object:
    if kw.get("kv_bits") is None:
        return wrapped(prompt, model, *args, **kw)
    others = (*args[:1], kw.get("draft_model"))
    models: list[Any] = [model, *(other for other in others if hasattr(other, "layers"))]
    settings = (kw.get("kv_group_size", _DEFAULT_GROUP_SIZE), kw["kv_bits"])
    unfit = [is_unfit for each in models for is_unfit in _unfit_layers(each, settings)]
    note = f"{sum(unfit)} of {len(unfit)} caches stay unquantised, as the model fails on them."
    set_note(ID, note if any(unfit) else "")
    if any(unfit):
        if kw.get("prompt_cache") is None:
            kw["prompt_cache"] = new_cache(*models, max_size=kw.get("max_kv_size"))
        for layer, is_unfit in zip(kw["prompt_cache"], unfit, strict=False):
            vars(layer)[_KEEP_PLAIN] = is_unfit
    return wrapped(prompt, model, *args, **kw)


def _quantise(
    wrapped: Wrapped[object], _: None, /, prompt_cache: Cache, *args: object, **kw: object
) -> None:
    if kw.get("kv_bits", True) is None:  # as on every step of most requests
        return
    fit = {at: c for at, c in enumerate(prompt_cache) if not getattr(c, _KEEP_PLAIN, False)}
    layers = list(fit.values())
    wrapped(layers, *args, **kw)
    for index, layer in zip(fit, layers, strict=True):
        prompt_cache[index] = layer


FIX = Fix(
    id=ID,
    symptom="With --kv-bits, Gemma and other sliding-window models fail every request.",
    remedy="Tries each layer without computing, and quantises those that the model can read so.",
    wraps=(*alone(_generate), GENERATE.wrap("maybe_quantize_kv_cache", _quantise, "prompt_cache")),
)
