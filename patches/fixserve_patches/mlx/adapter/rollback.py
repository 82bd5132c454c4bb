"""Evaluates a step of a prefill in such a way that it can be undone if it fails.

A failed step leaves arrays that were never written, even for rows that it only had to move, and
others that cannot be evaluated without running it again. None of them can be trusted. Keeping all
the earlier arrays would double the cache's memory, so a few layers are evaluated at a time, and
their earlier arrays are let go once the new ones, which hold the same rows, are known to be good.
"""

import copy
from typing import Any

from fixserve_patches.mlx.adapter.cache_shape import kinds, layers_of
from fixserve_patches.mlx.adapter.core import Cache, mx
from fixserve_patches.mlx.cache_arrays import arrays_in, unpin

# The most that is held twice: of rows, and of state that a step overwrites.
GROUP_BYTES = 128 * 2**20
_MOST_OTHER_BYTES = 2**30


def position_of(cache: Cache) -> int:
    """Return how many tokens the longest row holds, or 0 for a purely recurrent cache."""
    names = ("offset", "_offset", "_idx")
    counts = (getattr(layer, name, None) for layer in layers_of(cache) for name in names)
    return max((count for count in counts if isinstance(count, int)), default=0)


def _only_appends(layer: Any) -> bool:
    """Return whether a step will leave all of the layer's rows in front of its own."""
    names = ("KVCache", "QuantizedKVCache", "BatchKVCache", "BatchQuantizedKVCache")
    return type(layer) in kinds(*names) and layer.keys is not None


def _slides_in_order(layer: Any) -> bool:
    """Return whether a step will leave the end of the layer's window in front of its own rows."""
    if type(layer) not in kinds("RotatingKVCache", "BatchRotatingKVCache") or layer.keys is None:
        return False
    known = vars(layer)
    is_plain = not known.get("keep") and known.get("_lengths") is None
    return is_plain and known.get("_idx") == layer.keys.shape[2]


def _nbytes(layer: object) -> int:
    return sum(array.nbytes for array in arrays_in(layer))


class _Layer:
    """A layer of a cache, with a copy from before the step that shares its memory."""

    def __init__(self, live: Any) -> None:
        self.live = live
        self.before = copy.deepcopy(live)
        self.nbytes = _nbytes(live)
        self._window_rows = live.keys.shape[2] if _slides_in_order(live) else 0
        self.keeps_its_rows = bool(self._window_rows) or _only_appends(live)
        if not self.keeps_its_rows:
            unpin(self.before)

    def release(self, count: int) -> None:
        """Let go of the earlier rows, if the layer's new arrays hold them as well."""
        has_read_the_step = position_of([self.live]) == position_of([self.before]) + count
        if self.keeps_its_rows and has_read_the_step:
            self.before.keys = None
            self.before.values = None

    def undo(self, count: int) -> None:
        """Put the layer back as it was before a step of `count` tokens."""
        if self.keeps_its_rows and self.before.keys is None:
            self.before.keys = self._without_step(self.live.keys, count)
            self.before.values = self._without_step(self.live.values, count)
        vars(self.live).clear()
        vars(self.live).update(vars(self.before))

    def _without_step(self, rows: Any, count: int) -> Any:
        if not self._window_rows:
            return rows  # the offset says where they end
        # Zeros stand for the rows that have left the window. The next step drops them again.
        gone = self._window_rows - (rows.shape[2] - count)
        return mx.pad(rows[:, :, :-count], [(0, 0), (0, 0), (gone, 0), (0, 0)])


class Rollback:
    """Can undo the step of a KV cache that is about to read `count` tokens, two or more.

    Making one waits for the device, and raises any error of earlier work.
    """

    def __init__(self, cache: Cache, count: int) -> None:
        self._cache = cache
        self._count = count
        self._layers = _copies_of(cache)
        mx.eval(arrays_in([cache, [layer.before for layer in self._layers]]))
        mx.synchronize()

    def evaluate(self) -> None:
        """Evaluate what the model has written to the cache."""
        group: list[_Layer] = []
        for layer in self._layers:
            group.append(layer)
            if sum(each.nbytes for each in group if each.keeps_its_rows) >= GROUP_BYTES:
                mx.eval(arrays_in([each.live for each in group]))
                while group:
                    group.pop().release(self._count)
        mx.eval(arrays_in(self._cache))

    def undo(self) -> bool:
        """Put the cache back as it was. Return False if it is of a kind that cannot go back."""
        for layer in self._layers:
            layer.undo(self._count)
        return bool(self._layers)


def _copies_of(cache: Cache) -> list[_Layer]:
    """Return each layer with its copy, or no layers if they cannot be copied or are too large."""
    try:
        layers = [_Layer(layer) for layer in layers_of(cache)]
    except TypeError:  # a host's own class
        return []
    other_bytes = sum(layer.nbytes for layer in layers if not layer.keeps_its_rows)
    return layers if other_bytes <= _MOST_OTHER_BYTES else []
