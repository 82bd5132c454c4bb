"""Tells after a failure in a reply whether the rows of its prompt are still good.

A reply's steps are not waited for, so none can be undone. They only add rows, though, and a
checksum shows whether a failed one has lost the earlier rows as it moved them.
"""

from typing import Any

from fixserve_patches.mlx.adapter.cache_shape import kinds
from fixserve_patches.mlx.adapter.core import Array, Cache, mx
from fixserve_patches.mlx.adapter.rollback import position_of
from fixserve_patches.mlx.cache_arrays import arrays_in


def can_be_sealed(cache: Cache) -> bool:
    """Return whether a cache has nothing but rows of full attention."""
    known = kinds("KVCache", "QuantizedKVCache", "BatchKVCache")
    return all(type(layer) in known and layer.keys is not None for layer in cache)


class SealedRows:
    """The live cache of one sequence, with a checksum of the `length` tokens that it holds now."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.length = position_of(cache)
        self._checksums = self._read_checksums()

    def salvage(self) -> Cache | None:
        """Return a cache of those tokens if they are unharmed. The live one is then used up."""
        try:
            if not self._cache or self._read_checksums() != self._checksums:
                return None
            cache = [_as_one_row(layer) for layer in self._cache]
            for layer in cache:
                layer.trim(layer.offset - self.length)
            mx.eval(arrays_in(cache))
        except RuntimeError:  # what was left of the failed step has failed again
            return None
        return cache

    def _read_checksums(self) -> list[object]:
        rows = arrays_in([(layer.keys, layer.values) for layer in self._cache])
        sums = [_bits_of(array[:, :, : self.length]).sum(axis=(2, 3)) for array in rows]
        mx.eval(sums)
        return [each.tolist() for each in sums]


def _bits_of(array: Array) -> Array:
    """Return an array's bits as integers, whose sum is exact."""
    return array.view(mx.uint16 if array.itemsize == 2 else mx.uint32)


def _as_one_row(layer: Any) -> Any:
    return layer.extract(0) if type(layer) in kinds("BatchKVCache") else layer
