"""Remembers which tokens a prompt cache stands for.

The record lives on one of the cache's layers, so it survives `copy.deepcopy` and pickling.
It is believed only while that layer is as it was when the record was made.
"""

from array import array
from collections.abc import Iterable
from typing import Any

from fixserve import Proceed
from fixserve_patches.mlx.adapter.cache_shape import is_empty, layers_of
from fixserve_patches.mlx.adapter.core import Cache

_RECORD = "_fixserve_history"
_TOKEN_BYTES = array("q").itemsize


def remember_tokens(cache: Cache, tokens: Iterable[int]) -> None:
    """Declare that `cache`, as it is now, continues the conversation `tokens`.

    Include any tokens that a sparse prefill left out of the cache.
    """
    packed = array("q", tokens)
    if (layer := _record_holder(cache)) is not None:
        vars(layer).pop(_RECORD, None)
        if len(packed) >= (length_of(cache) or 0):
            vars(layer)[_RECORD] = (packed.tobytes(), _mark(layer))


def recall_tokens(cache: Cache | None) -> list[int] | None:
    """The conversation so far, or None where it is not known."""
    if cache is None or is_empty(cache):
        return []
    layer = _record_holder(cache)
    if layer is None or _RECORD not in vars(layer):
        return None
    packed, mark = vars(layer)[_RECORD]
    unchanged = mark == _mark(layer) if isinstance(mark, int) else mark is _mark(layer)
    if not unchanged:
        del vars(layer)[_RECORD]  # else the offset could come to match it again
        return None
    return array("q", packed).tolist()


def length_of(cache: Cache) -> int | None:
    """The cache's offset, or None for a purely recurrent one."""
    mark = _mark(_record_holder(cache))
    return mark if isinstance(mark, int) else None


def trim(proceed: Proceed[object], layer: Any, /) -> object:
    """A step around a layer's `trim`, so that its record shrinks with it."""
    record, before = vars(layer).pop(_RECORD, None), layer.offset
    trimmed = proceed()
    if record is not None and record[1] == before:
        # After a sparse prefill there is no telling which tokens were trimmed.
        dense = len(record[0]) == before * _TOKEN_BYTES
        if dense or layer.offset == before:
            kept = record[0][: layer.offset * _TOKEN_BYTES] if dense else record[0]
            vars(layer)[_RECORD] = (kept, layer.offset)
    return trimmed


def _record_holder(cache: Cache) -> Any:
    marked = [layer for layer in layers_of(cache) if _mark(layer) is not None]
    counting = (layer for layer in marked if isinstance(_mark(layer), int))
    return next(counting, marked[0] if marked else None)


def _mark(layer: Any) -> Any:
    """Something that changes whenever the layer takes a token: its offset, or its state."""
    if isinstance(offset := getattr(layer, "offset", None), int):
        return offset
    states = getattr(layer, "cache", None)
    return states[0] if isinstance(states, list) and states else None
