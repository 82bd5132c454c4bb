"""Finds the size of a model's checkpoints from its arrays' shapes. MLX is lazy, so nothing runs."""

import math
from typing import Any, NamedTuple

from fixserve.records import log_failure
from fixserve_patches.mlx.adapter.cache_shape import layers_of
from fixserve_patches.mlx.adapter.core import Model, mx
from fixserve_patches.mlx.cache_arrays import arrays_in
from fixserve_patches.mlx_lm.adapter.cache_parts import always_trims, needs_checkpoints
from fixserve_patches.mlx_lm.adapter.upstream import DEFAULT_PREFILL_STEP, new_cache


class _Window(NamedTuple):
    row_bytes: float
    most_rows: float


class CheckpointSize:
    """The size of one checkpoint of some models, such as a model and its draft.

    Recurrent layers have a fixed size, and a sliding window grows until it is full.
    """

    def __init__(self, models: list[Model]) -> None:
        self._fixed_bytes = 0
        self._windows: list[_Window] = []
        try:
            for model in models:
                self._add(model)
        except Exception as error:  # the store still evicts what it cannot afford
            log_failure("measuring a checkpoint", error)

    def after(self, tokens: int) -> int:
        """Return the bytes of a checkpoint that is taken after so many tokens."""
        in_windows = sum(each.row_bytes * min(tokens, each.most_rows) for each in self._windows)
        return self._fixed_bytes + int(in_windows)

    def _add(self, model: Model) -> None:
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
                self._windows.append(_Window(size / keys.shape[-2], _most_rows(layer)))
            else:
                self._fixed_bytes += size


def _most_rows(layer: Any) -> float:
    chunk_size = getattr(layer, "chunk_size", None)
    if chunk_size:
        # Beside its chunk, a chunked cache holds the last step of a prefill.
        return float(chunk_size + DEFAULT_PREFILL_STEP)
    return float(getattr(layer, "max_size", None) or math.inf)
