"""What a model's requests take, from the shapes of its arrays. MLX is lazy, so nothing is run."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from fixserve import set_note
from fixserve.events import log_failure
from fixserve_patches.features.memory.admission import Admission
from fixserve_patches.features.memory.budget import budget_for, machine_memory
from fixserve_patches.features.mlx.adapter.cache_shape import layers_of
from fixserve_patches.features.mlx.adapter.core import Cache, mx
from fixserve_patches.features.mlx.cache_arrays import arrays_in

# A cache grows by this many rows at a time.
_GROWTH = 256
_FLOAT_BYTES = 4
# How many arrays of a layer's widest kind a prefill has alive at once.
_ACTIVATIONS = 8
# For other sizes of a head, Metal too keeps all scores of a step.
_FUSED_HEAD_SIZES = (64, 80, 128)
_HEAD_COUNTS = ("n_heads", "num_heads", "num_attention_heads")


def admission_for(
    fix_id: str,
    loaded: Sequence[Any],
    readers: Sequence[Any],
    new_cache: Callable[[Any], Cache],
    kv_bits: float | None,
) -> Admission | None:
    """All `loaded` models count as weights, and the `readers` keep a cache."""
    try:
        costs = _Costs(loaded, readers, new_cache, kv_bits)
    except Exception as error:
        log_failure("measuring the model", error)
        set_note(fix_id, "Off, as the size of this model's cache cannot be told.")
        return None
    if (budget := budget_for(fix_id, costs.weights, _default_budget())) is None:
        return None
    mx.set_cache_limit(min(mx.set_cache_limit(0), budget // 50))
    return Admission(fix_id, budget, costs)


def _default_budget() -> int | None:
    if mx.metal.is_available():
        return int(mx.device_info()["max_recommended_working_set_size"])
    # Another GPU has memory of its own.
    return machine_memory() if mx.default_device().type == mx.DeviceType.cpu else None


def _parameters(module: Any) -> list[Any]:
    return [array for _, array in import_module("mlx.utils").tree_flatten(module.parameters())]


class _Costs:
    def __init__(
        self,
        loaded: Sequence[Any],
        readers: Sequence[Any],
        new_cache: Callable[[Any], Cache],
        kv_bits: float | None,
    ) -> None:
        self.weights = sum(array.nbytes for model in loaded for array in _parameters(model))
        self._fixed, self._score_bytes = 0, 0
        # The bytes of a row, by the most rows that are kept.
        self._rows: dict[float, float] = {}
        for model in readers:
            model(mx.array([[0]]), cache=(cache := new_cache(model)))
            for layer in layers_of(cache):
                self._add(layer, model, kv_bits)
        weights = (array for layer in readers[0].layers for array in _parameters(layer))
        self._width = max(array.shape[-2] for array in weights if array.ndim > 1)

    def _add(self, layer: Any, model: Any, kv_bits: float | None) -> None:
        size, keys = sum(array.nbytes for array in arrays_in(layer)), getattr(layer, "keys", None)
        if not isinstance(keys, mx.array):
            self._fixed += size
            return
        most = getattr(layer, "max_size", None) or getattr(layer, "chunk_size", None)
        share = (kv_bits + 1) / (8 * keys.itemsize) if kv_bits and not most else 1
        key = most or float("inf")
        self._rows[key] = self._rows.get(key, 0) + share * size / keys.shape[-2]
        is_fused = mx.metal.is_available() and keys.shape[-1] in _FUSED_HEAD_SIZES and not kv_bits
        if is_fused:  # which leaves the mask
            self._score_bytes = max(self._score_bytes, 1)
        elif self._score_bytes <= 1:
            counts = (vars(module).get(name) for module in model.modules() for name in _HEAD_COUNTS)
            heads = max((count for count in counts if isinstance(count, int)), default=32)
            self._score_bytes = 2 * heads * keys.itemsize + _FLOAT_BYTES

    def state(self, tokens: int) -> int:
        rows = (size * (min(tokens, most) + _GROWTH) for most, size in self._rows.items())
        return int(self._fixed + sum(rows))

    def workspace(self, step: int, tokens: int) -> int:
        windows = sum(size for most, size in self._rows.items() if most < tokens)
        activations = _ACTIVATIONS * self._width * _FLOAT_BYTES
        return int(step * (activations + windows + tokens * self._score_bytes))
