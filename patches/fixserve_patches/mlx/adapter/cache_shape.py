"""Reads how many tokens a prompt cache holds, and gives an empty one the shape of another."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fixserve_patches.mlx.adapter.core import Array, Cache, mx

# mlx-vlm has a copy of mlx-lm's classes.
_HOMES = ("mlx_lm.models.cache", "mlx_vlm.models.cache")
# What `lengthen` and `find_flaw` need of the module that holds them.
WRITE_POSITION = "RotatingKVCache._idx"


def kinds(*names: str) -> tuple[type[Any], ...]:
    """Return the cache classes of these names, from each library that is loaded."""
    found = (getattr(sys.modules.get(home), name, None) for home in _HOMES for name in names)
    return tuple(kind for kind in found if kind is not None)


class CacheMismatchError(ValueError):
    """Raised for a cache that disagrees with itself, or with the tokens that it stands for."""

    def __init__(self, flaw: str) -> None:
        super().__init__(f"The prompt cache is damaged: {flaw}. Drop it and send the whole prompt.")


class BeforeUpdate:
    """A cache whose offset stays what it was. A batch's is an array, and changes in place."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self.offset = cache.offset
        if isinstance(cache.offset, mx.array):
            cache.offset = mx.array(cache.offset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """Pass for the cache itself, since mlx-vlm picks its attention by the cache's class."""
        return type(self._cache)


def layers_of(cache: Iterable[Any]) -> Iterator[Any]:
    """Yield a cache's layers, with those of a `CacheList` in its place."""
    for layer in cache:
        if isinstance(layer, kinds("CacheList")):
            yield from layers_of(layer.caches)
        else:
            yield layer


def is_empty(cache: Cache | None) -> bool:
    """Return whether a cache is known to hold no token."""
    return all(_holds_nothing(layer) for layer in layers_of(cache or ()))


def _holds_nothing(layer: Any) -> bool:
    if isinstance(layer, kinds("ArraysCache")):
        return all(state is None for state in layer.cache)
    offset = getattr(layer, "offset", None)
    return isinstance(offset, int) and offset == 0


def counting_layers(cache: Iterable[Any]) -> list[Any]:
    """Return the layers whose offset counts tokens, but no subclass, which may count otherwise."""
    known = kinds("KVCache", "RotatingKVCache", "QuantizedKVCache", "ChunkedKVCache")
    return [layer for layer in layers_of(cache) if type(layer) in known]


def has_only_rows(layer: Any) -> bool:
    """Return whether any stretch of a layer's tokens can be cut out, and joined to another."""
    return type(layer) in kinds("KVCache", "QuantizedKVCache")


def holds_only_attention(cache: Cache) -> bool:
    """Return whether all layers hold attention's rows, in which alone padding can be masked."""
    return all(type(layer) in kinds("KVCache", "RotatingKVCache") for layer in layers_of(cache))


def attention_layers(cache: Cache) -> list[Any]:
    """Return the layers of attention that hold any rows."""
    known = kinds("KVCache", "RotatingKVCache")
    return [
        layer for layer in layers_of(cache) if isinstance(layer, known) and layer.keys is not None
    ]


def lengthen(cache: Cache, extra: int) -> None:
    """Repeat each layer's first row, as if that many more tokens had been read."""
    for layer in attention_layers(cache):
        layer.offset += extra
        rows = min(layer.offset, getattr(layer, "max_size", layer.offset))
        layer.keys = mx.repeat(layer.keys[..., :1, :], rows, axis=-2)
        layer.values = mx.repeat(layer.values[..., :1, :], rows, axis=-2)
        if hasattr(layer, "_idx"):
            layer._idx = rows


def find_flaw(cache: Iterable[Any], token_count: int | None = None) -> str | None:
    """Say how the cache disagrees with itself or with `token_count`, if it does."""
    layers = counting_layers(cache)
    for layer in layers:
        stored = _stored_rows(layer)
        needed = _needed_rows(layer)
        if stored < needed:
            return f"a layer stores {stored} rows where its offset {layer.offset} needs {needed}"
    # Some models keep layers that they never fill.
    offsets = {layer.offset for layer in layers if layer.keys is not None}
    if token_count is not None and offsets - {token_count}:
        return f"it holds {sorted(offsets)} tokens but stands for {token_count}"
    return None


def _stored_rows(layer: Any) -> int:
    if layer.keys is None:
        return 0
    return min(_row_count(layer.keys), _row_count(layer.values))


def _row_count(rows: Any) -> int:
    is_quantized = isinstance(rows, (list, tuple))  # as data, scales and biases
    return int((rows[0] if is_quantized else rows).shape[2])


def _needed_rows(layer: Any) -> int:
    if isinstance(layer, kinds("RotatingKVCache")):
        return int(max(min(layer.offset, layer.max_size), layer._idx))
    return int(layer.offset - getattr(layer, "start_position", 0))


def extend_with_empty(proceed: Callable[[], None], batch: Any, /, other: Any) -> None:
    """Wrap `extend`, which makes up an empty side's arrays with the wrong type or batch size."""
    if batch.keys is None and other.keys is None:
        batch.offset = mx.concatenate([batch.offset, other.offset])
        batch.left_padding = mx.concatenate([batch.left_padding, other.left_padding])
        return
    for empty, filled in ((batch, other), (other, batch)):
        if empty.keys is None:
            empty.keys = _without_tokens(filled.keys, empty.offset.size)
            empty.values = _without_tokens(filled.values, empty.offset.size)
    proceed()


def _without_tokens(like: Array, batch_size: int) -> Array:
    _, heads, _, head_size = like.shape
    return mx.zeros((batch_size, heads, 0, head_size), like.dtype)
