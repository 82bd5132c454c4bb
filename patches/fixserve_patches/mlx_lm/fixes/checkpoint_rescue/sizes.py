"""The size of a model's checkpoints, from its arrays' shapes. MLX is lazy, so nothing runs."""

import math
from typing import Any

from fixserve import attached
from fixserve.records import log_failure
from fixserve_patches.mlx.adapter.cache_shape import layers_of
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx.cache_arrays import arrays_in
from fixserve_patches.mlx_lm.adapter.cache_parts import always_trims, needs_checkpoints
from fixserve_patches.mlx_lm.adapter.types import ModelProvider
from fixserve_patches.mlx_lm.adapter.upstream import new_cache

# Beside its chunk, a chunked cache holds the last step of a prefill.
_USUAL_STEP = 2048


class CheckpointSize:
    """Recurrent layers have a fixed size, and a window grows until it is full."""

    def __init__(self) -> None:
        self._fixed = 0
        # The bytes of a row, and the most rows that are kept.
        self._windows: list[tuple[float, float]] = []

    def add(self, model: Any) -> None:
        cache = new_cache(model)
        if not needs_checkpoints(cache):
            return
        model(mx.array([[0]]), cache=cache)
        for layer in layers_of(cache):
            if always_trims(layer):
                continue
            size = sum(array.nbytes for array in arrays_in(layer))
            keys = getattr(layer, "keys", None)
            if isinstance(keys, mx.array):
                self._windows.append((size / keys.shape[-2], _most_rows(layer)))
            else:
                self._fixed += size

    def after(self, tokens: int) -> int:
        return self._fixed + int(sum(row * min(tokens, most) for row, most in self._windows))


def _most_rows(layer: Any) -> float:
    if chunk := getattr(layer, "chunk_size", None):
        return float(chunk + _USUAL_STEP)
    return float(getattr(layer, "max_size", None) or math.inf)


def size_of_checkpoints(provider: ModelProvider) -> CheckpointSize:
    """A checkpoint holds the draft model's state too."""

    def measure() -> CheckpointSize:
        size = CheckpointSize()
        try:
            for model in (provider.model, provider.draft_model):
                if model is not None:
                    size.add(model)
        except Exception as error:  # the store still evicts what it cannot afford
            log_failure("measuring a checkpoint", error)
        return size

    return attached(provider.model, "checkpoint_size", measure)
