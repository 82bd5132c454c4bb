"""Works out what a model's requests take, from the shapes of its arrays.

MLX is lazy, so nothing is run.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from fixserve import set_note
from fixserve.records import log_failure
from fixserve_patches.mlx.adapter.cache_shape import layers_of
from fixserve_patches.mlx.adapter.core import Cache, mx
from fixserve_patches.mlx.cache_arrays import arrays_in
from fixserve_patches.mlx.memory_bounds import bounds_for
from fixserve_patches.shared.memory.admission import Admission
from fixserve_patches.shared.memory.footprint import Footprint

_FLOAT_BYTES = 4
# How many arrays of a layer's widest kind a prefill has alive at once.
_ACTIVATIONS = 8
# Metal fuses attention for these sizes of a head. For others it too keeps all scores of a step.
_FUSED_HEAD_SIZES = (64, 80, 128)
_HEAD_COUNTS = ("n_heads", "num_heads", "num_attention_heads")


def admission_for(
    fix_id: str,
    loaded: Sequence[Any],
    readers: Sequence[Any],
    new_cache: Callable[[Any], Cache],
    kv_bits: float | None,
) -> Admission | None:
    """Return what admits requests within the memory budget, or None if there is no budget.

    All `loaded` models count for their weights. The `readers` are those that keep a KV cache.
    """
    try:
        costs = ModelCosts(loaded, readers, new_cache, kv_bits)
    except Exception as error:
        log_failure("measuring the model", error)
        set_note(fix_id, "Off, as the size of this model's cache cannot be told.")
        return None
    bounds = bounds_for(fix_id, costs.weights)
    return Admission(fix_id, Footprint(costs, bounds)) if bounds else None


def _parameters(module: Any) -> list[Any]:
    return [array for _, array in import_module("mlx.utils").tree_flatten(module.parameters())]


class ModelCosts:
    """The bytes of a model's weights, of its cache, and of a pass."""

    def __init__(
        self,
        loaded: Sequence[Any],
        readers: Sequence[Any],
        new_cache: Callable[[Any], Cache],
        kv_bits: float | None,
    ) -> None:
        self.weights = sum(array.nbytes for model in loaded for array in _parameters(model))
        self._recurrent = 0
        self._score_bytes = 0
        self._widest_row = 0
        # The bytes of a token's rows, by the window of their layers. Full attention's is infinite.
        self._row_bytes: dict[float, float] = defaultdict(float)
        for model in readers:
            cache = new_cache(model)
            model(mx.array([[0]]), cache=cache)
            for layer in layers_of(cache):
                self._add(layer, model, kv_bits)
        weights = (array for layer in readers[0].layers for array in _parameters(layer))
        self._width = max(array.shape[-2] for array in weights if array.ndim > 1)
        windows = sum(
            size * window for window, size in self._row_bytes.items() if window < math.inf
        )
        self.checkpoint = int(self._recurrent + windows)

    def state(self, tokens: int) -> int:
        """Return the bytes of a cache with rows for `tokens`."""
        rows = sum(size * min(tokens, window) for window, size in self._row_bytes.items())
        return int(self._recurrent + rows)

    def workspace(self, step: int, tokens: int) -> int:
        """Return what a pass over `step` tokens takes beside a cache of `tokens`."""
        # A sliding window holds a step's rows on top of its own.
        windows = sum(size for window, size in self._row_bytes.items() if window < tokens)
        activations = _ACTIVATIONS * self._width * _FLOAT_BYTES
        attending = step * (activations + windows + tokens * self._score_bytes)
        # A cache grows before it is attended to, by a copy of one layer at a time.
        growing = tokens * self._widest_row
        return int(max(attending, growing))

    def _add(self, layer: Any, model: Any, kv_bits: float | None) -> None:
        """Count the bytes of a cache's layer that has read one token."""
        size = sum(array.nbytes for array in arrays_in(layer))
        keys = getattr(layer, "keys", None)
        if not isinstance(keys, mx.array):
            self._recurrent += size
            return
        window = getattr(layer, "max_size", None) or getattr(layer, "chunk_size", None)
        # Only full attention is quantized. Its scales and biases take about one bit more.
        share = (kv_bits + 1) / (8 * keys.itemsize) if kv_bits and not window else 1
        self._row_bytes[window or math.inf] += share * size / keys.shape[-2]
        if not window:
            self._widest_row = max(self._widest_row, size // keys.shape[-2])
        if self._score_bytes <= 1:
            self._score_bytes = _score_bytes(layer, model, kv_bits)


def _score_bytes(layer: Any, model: Any, kv_bits: float | None) -> int:
    """Return what attention takes for each pair of a new token and a cached one."""
    head_size = layer.keys.shape[-1]
    if mx.metal.is_available() and head_size in _FUSED_HEAD_SIZES and not kv_bits:
        return 1  # the mask
    counts = (vars(module).get(name) for module in model.modules() for name in _HEAD_COUNTS)
    heads = max((count for count in counts if isinstance(count, int)), default=32)
    # Masking and softmax reuse the scores' buffer. Latent attention adds scores for positions.
    is_latent = getattr(layer, "values", layer.keys).shape[-1] != head_size
    arrays = 2 if is_latent else 1
    return int(arrays * heads * layer.keys.itemsize + _FLOAT_BYTES)
