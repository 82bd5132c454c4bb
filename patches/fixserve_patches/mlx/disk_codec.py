"""MLX caches as files: the arrays as safetensors, and all else of a layer as JSON beside them."""

import copy
import json
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from fixserve_patches.mlx.adapter.cache_shape import has_only_rows, kinds, layers_of
from fixserve_patches.mlx.adapter.core import Array, Cache, mx
from fixserve_patches.mlx.cache_arrays import arrays_in, own_attributes
from fixserve_patches.mlx.safetensors_bytes import load_safetensors, safetensors_parts
from fixserve_patches.shared.checkpoints.tokens import length
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.states import Checkpoint, Encoded, Snapshot, State

# A file can name only a cache class of the servers' own, and nothing of that is run.
_HOMES = ("mlx_lm.models.", "mlx_vlm.")
_TOKEN_AXIS = 2


def split(cache: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Return the layers that hold rows of full attention, and the others."""
    layers = list(layers_of(cache))
    row_layers = [layer for layer in layers if has_only_rows(layer)]
    other_layers = [layer for layer in layers if not has_only_rows(layer)]
    return row_layers, other_layers


def snapshot_of(
    cache_files: CacheFiles,
    tokens: bytes,
    row_layers: Sequence[Any],
    other_layers: Sequence[Any] = (),
) -> Snapshot:
    """Return a snapshot of the layers of a `split` cache, none of which may change any more.

    The `other_layers` become the checkpoint at the last token.
    """
    end = length(tokens)
    checkpoints = {end: checkpoint_of(other_layers, _size(other_layers))} if other_layers else {}
    rows = partial(encode_rows, row_layers)
    return Snapshot(cache_files, tokens, end, rows, _size(row_layers), checkpoints)


def checkpoint_of(layers: Sequence[Any], nbytes: int) -> Checkpoint:
    """Return a checkpoint of these layers, which is encoded only when it is written."""
    return Checkpoint(nbytes, partial(_encode_checkpoint, list(layers)))


def restore(blank: Cache, state: State) -> Cache:
    """Return a cache with the layout of `blank`, which holds the state's tokens."""
    row_layers = _decode_rows(state)
    other_layers = _decode(state.checkpoint) if state.checkpoint else []
    blank_rows, blank_others = split(blank)
    if len(row_layers) != len(blank_rows) or len(other_layers) != len(blank_others):
        raise ValueError("the layers are not the model's")

    def filled(layer: Any) -> Any:
        if isinstance(layer, kinds("CacheList")):
            return type(layer)(*[filled(part) for part in layer.caches])
        return row_layers.pop(0) if has_only_rows(layer) else other_layers.pop(0)

    return [filled(layer) for layer in blank]


def _decode_rows(state: State) -> list[Any]:
    """Return the layers that hold rows, each joined from its stretches in the state's files."""
    stretches = [
        [_cut(layer, first, last) for layer in _decode(encoded)]
        for encoded, first, last in state.rows
    ]
    parts_by_layer = list(zip(*stretches, strict=True))
    # Each layer's parts are freed as soon as they are joined, so only one layer is held twice.
    del stretches
    layers = []
    while parts_by_layer:
        layers.append(_joined(parts_by_layer.pop(0)))
    if any(layer.keys is not None and layer.offset != state.position for layer in layers):
        raise ValueError("the rows do not reach the position")
    return layers


def _size(layers: Sequence[Any]) -> int:
    return sum(array.nbytes for array in arrays_in(list(layers)))


def encode_rows(layers: Sequence[Any], start: int, stop: int) -> Encoded:
    """Return the content of a file with these rows of each layer."""
    if any(layer.keys is not None and layer.offset < stop for layer in layers):
        raise ValueError("the rows do not reach the position")
    return _encode([_cut(layer, start, stop) for layer in layers])


def _encode_checkpoint(layers: Sequence[Any]) -> Encoded:
    return _encode([_without_trimmed_rows(layer) for layer in layers])


def _without_trimmed_rows(layer: Any) -> Any:
    """Return a layer without the rows past its offset, which may be a private request's.

    Trimming a sliding window only moves its offset.
    """
    is_window = type(layer).__name__ == "RotatingKVCache" and isinstance(layer.keys, mx.array)
    if is_window and layer.offset < layer.keys.shape[_TOKEN_AXIS]:
        return _cut(layer, 0, layer.offset)
    return layer


def _cut(layer: Any, start: int, stop: int) -> Any:
    """Return a copy of a layer with only the rows from `start` up to `stop`."""

    def cut(rows: Any) -> Any:
        if isinstance(rows, mx.array):
            return rows[:, :, start:stop]
        return tuple(map(cut, rows))  # quantized rows are several arrays

    part = copy.copy(layer)
    if part.keys is not None:  # some models never fill a layer
        part.keys = cut(layer.keys)
        part.values = cut(layer.values)
        part.offset = stop - start
    return part


def _joined(parts: Sequence[Any]) -> Any:
    """Return one evaluated layer with the rows of all these."""

    def join(stretches: Sequence[Any]) -> Any:
        if isinstance(stretches[0], mx.array):
            return mx.concatenate(list(stretches), _TOKEN_AXIS)
        return tuple(map(join, zip(*stretches, strict=True)))  # quantized rows are several arrays

    whole = copy.copy(parts[0])
    if whole.keys is not None:
        whole.keys = join([part.keys for part in parts])
        whole.values = join([part.values for part in parts])
        whole.offset = sum(part.offset for part in parts)
        mx.eval(whole.keys, whole.values)
    return whole


def _encode(layers: list[Any]) -> Encoded:
    """Return the content of a file with these layers."""
    arrays: dict[str, Array] = {}

    def describe(value: Any) -> object:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, mx.array) and value.size:
            number = str(len(arrays))
            arrays[number] = value
            return ["array", number]
        if isinstance(value, mx.array):  # which safetensors cannot hold
            return ["empty", value.shape, str(value.dtype).rpartition(".")[2]]
        if type(value) in (list, tuple):
            return [type(value).__name__, *map(describe, value)]
        kind = _cache_class(type(value).__module__, type(value).__name__)
        attributes = {name: describe(held) for name, held in own_attributes(value).items()}
        return ["cache", kind.__module__, kind.__name__, attributes]

    description = json.dumps(describe(layers))
    to_write = dict(arrays)
    arrays.clear()  # `describe` refers to itself, and would keep them until Python collects cycles
    return safetensors_parts(to_write, {"layers": description})


def _decode(encoded: bytes) -> list[Any]:
    """Return the layers in the content of a file."""
    arrays, metadata = load_safetensors(encoded)

    def build(described: Any) -> Any:
        match described:
            case ["array", name]:
                return arrays.pop(name)
            case ["empty", shape, dtype]:
                return mx.zeros(shape, getattr(mx, dtype.replace("bool", "bool_")))
            case ["list", *items]:
                return list(map(build, items))
            case ["tuple", *items]:
                return tuple(map(build, items))
            case ["cache", module, name, attributes]:
                layer = object.__new__(_cache_class(module, name))
                vars(layer).update({key: build(held) for key, held in attributes.items()})
                return layer
        return described

    return list(build(json.loads(metadata["layers"])))


def _cache_class(module: str, name: str) -> type[Any]:
    """Return the cache class of this name, or raise TypeError unless it is the server's own."""
    kind = getattr(sys.modules.get(module), name, None) if module.startswith(_HOMES) else None
    if not (isinstance(kind, type) and hasattr(kind, "state")):
        raise TypeError(f"{module}.{name} is no cache class of the server's")
    return kind
