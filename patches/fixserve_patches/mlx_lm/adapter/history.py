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

# The packed tokens, and the layer's version at that time. Hosts pickle caches, so this is a plain
# tuple, which loads without fixserve.
_Record = tuple[bytes, Any]
_ATTRIBUTE = "_fixserve_history"
_TOKEN_BYTES = array("q").itemsize


def remember_tokens(cache: Cache, tokens: Iterable[int]) -> None:
    """Declare that `cache`, as it is now, continues the conversation `tokens`.

    Include any tokens that a sparse prefill left out of the cache.
    """
    packed = array("q", tokens)
    layer = _record_holder(cache)
    if layer is None:
        return
    remove_record(layer)
    if len(packed) >= (length_of(cache) or 0):
        _set_record(layer, packed.tobytes())


def recall_tokens(cache: Cache | None) -> list[int] | None:
    """Return the tokens of the conversation so far, or None if they are not known."""
    if cache is None or is_empty(cache):
        return []
    layer = _record_holder(cache)
    record = None if layer is None else _record_of(layer)
    if record is None:
        return None
    packed, version = record
    current = _version_of(layer)
    is_unchanged = version == current if isinstance(version, int) else version is current
    if not is_unchanged:
        remove_record(layer)  # else the offset could come to match it again
        return None
    return array("q", packed).tolist()


def length_of(cache: Cache) -> int | None:
    """Return the cache's offset, or None for a purely recurrent cache."""
    version = _version_of(_record_holder(cache))
    return version if isinstance(version, int) else None


def trim(proceed: Proceed[object], layer: Any, /) -> object:
    """Run a layer's `trim`, and shrink its record with it. This is a step around that method."""
    record = _record_of(layer)
    remove_record(layer)
    old_offset = layer.offset
    result = proceed()
    if record is None:
        return result
    packed, version = record
    if version != old_offset:
        return result
    if len(packed) == old_offset * _TOKEN_BYTES:
        _set_record(layer, packed[: layer.offset * _TOKEN_BYTES])
    elif layer.offset == old_offset:
        # After a sparse prefill there is no telling which tokens a trim took, unless it took none.
        _set_record(layer, packed)
    return result


def remove_record(layer: Any) -> None:
    """Make a layer forget its tokens, if it has a record of them."""
    vars(layer).pop(_ATTRIBUTE, None)


def _record_of(layer: Any) -> _Record | None:
    record: _Record | None = vars(layer).get(_ATTRIBUTE)
    return record


def _set_record(layer: Any, packed: bytes) -> None:
    vars(layer)[_ATTRIBUTE] = (packed, _version_of(layer))


def _record_holder(cache: Cache) -> Any:
    """Return the first layer that has an offset, or else the first that has a state, or None."""
    candidates = [layer for layer in layers_of(cache) if _version_of(layer) is not None]
    for layer in candidates:
        if isinstance(_version_of(layer), int):
            return layer
    return candidates[0] if candidates else None


def _version_of(layer: Any) -> Any:
    """Return something that changes whenever the layer takes a token: its offset, or its state."""
    offset = getattr(layer, "offset", None)
    if isinstance(offset, int):
        return offset
    states = getattr(layer, "cache", None)
    return states[0] if isinstance(states, list) and states else None
