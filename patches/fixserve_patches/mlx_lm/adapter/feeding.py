"""Runs the loaded model over tokens of a prompt, outside upstream's own loops."""

from typing import Any

from fixserve_patches.mlx.adapter.core import Cache, mx
from fixserve_patches.mlx.prefill import in_safe_steps, prefill_owner
from fixserve_patches.mlx_lm.adapter.types import ModelProvider
from fixserve_patches.mlx_lm.adapter.upstream import new_cache

_CURED_BY = "mlx-lm.graceful-decode"


def feed(provider: ModelProvider, tokens: list[int], cache: Cache) -> None:
    """Have the model, and its draft if it has one, read these tokens into their joint cache."""
    chunk = mx.array(tokens)[None]
    assert provider.model is not None
    model = _guarded(provider.model)
    if provider.draft_model is None:
        model(chunk, cache=cache)
    else:
        split = len(new_cache(provider.model))
        model(chunk, cache=cache[:split])
        _guarded(provider.draft_model)(chunk, cache=cache[split:])
    mx.eval([layer.state for layer in cache])
    mx.clear_cache()


def _guarded(model: Any) -> Any:
    """Return a model that repeats a step which the device fails, unless that fix is off."""
    return in_safe_steps(model, _CURED_BY) if prefill_owner.get() else model
