"""MLX caches as files: the arrays as safetensors, and all else of a layer as JSON beside them."""

import copy
import json
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from fixserve_patches.mlx.adapter.cache_shape import has_only_rows, layers_of
from fixserve_patches.mlx.adapter.core import Array, Cache, mx
from fixserve_patches.mlx.cache_arrays import arrays_in
from fixserve_patches.mlx.safetensors_bytes import load_safetensors, safetensors_parts
from fixserve_patches.shared.checkpoints.tokens import length
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.states import Checkpoint, Encoded, Snapshot, State

# A file can name only a cache class of the servers' own, and nothing of that is run.
_HOMES = ("mlx_lm.models.", "mlx_vlm.")
_TOKEN_AXIS = 2


def split(cache: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """The layers that hold rows of full attention, and the others."""
    layers = [*layers_of(cache)]
    return [*filter(has_only_rows, layers)], [each for each in layers if not has_only_rows(each)]


def snapshot_of(
    cache_files: CacheFiles, tokens: bytes, body: Sequence[Any], others: Sequence[Any] = ()
) -> Snapshot:
    """`others` are the checkpoint at the last token. None of these layers may change any more."""
    saved = {length(tokens): checkpoint_of(others, _size(others))} if others else {}
    return Snapshot(
        cache_files, tokens, length(tokens), partial(encode_rows, body), _size(body), saved
    )


def checkpoint_of(layers: Sequence[Any], nbytes: int) -> Checkpoint:
    return Checkpoint(nbytes, partial(_encode_checkpoint, [*layers]))


def restore(blank: Cache, state: State) -> Cache:
    """Like `blank`, with the state's tokens read."""
    stretches = [
        [_cut(layer, first, last) for layer in _decode(encoded)]
        for encoded, first, last in state.rows
    ]
    columns = [*zip(*stretches, strict=True)]
    del stretches
    rows = [_joined(columns.pop(0)) for _ in range(len(columns))]
    if any(layer.keys is not None and layer.offset != state.position for layer in rows):
        raise ValueError("the rows do not reach the position")
    parts = {True: rows, False: _decode(state.checkpoint) if state.checkpoint else []}
    if [len(each) for each in parts.values()] != [len(each) for each in split(blank)]:
        raise ValueError("the layers are not the model's")

    def fill(layer: Any) -> Any:
        if [*layers_of([layer])] == [layer]:
            return parts[has_only_rows(layer)].pop(0)
        return type(layer)(*[fill(part) for part in layer.caches])

    return [fill(layer) for layer in blank]


def _size(layers: Sequence[Any]) -> int:
    return sum(array.nbytes for array in arrays_in([*layers]))


def encode_rows(body: Sequence[Any], start: int, stop: int) -> Encoded:
    """Returns the content of a file with these rows of each layer."""
    if any(layer.keys is not None and layer.offset < stop for layer in body):
        raise ValueError("the rows do not reach the position")
    return _encode([_cut(layer, start, stop) for layer in body])


def _encode_checkpoint(layers: Sequence[Any]) -> Encoded:
    return _encode([*map(_without_trimmed_rows, layers)])


def _without_trimmed_rows(layer: Any) -> Any:
    """Trimming a window only moves its offset. The rows past that may be a private request's."""
    is_window = type(layer).__name__ == "RotatingKVCache" and isinstance(layer.keys, mx.array)
    if is_window and layer.offset < layer.keys.shape[_TOKEN_AXIS]:
        return _cut(layer, 0, layer.offset)
    return layer


def _cut(layer: Any, start: int, stop: int) -> Any:
    def cut(held: Any) -> Any:
        return held[:, :, start:stop] if isinstance(held, mx.array) else (*map(cut, held),)

    if (part := copy.copy(layer)).keys is not None:  # some models never fill a layer
        part.keys, part.values, part.offset = cut(layer.keys), cut(layer.values), stop - start
    return part


def _joined(parts: Sequence[Any]) -> Any:
    def join(*held: Any) -> Any:
        is_plain = isinstance(held[0], mx.array)
        return mx.concatenate([*held], _TOKEN_AXIS) if is_plain else (*map(join, *held),)

    if (whole := copy.copy(parts[0])).keys is not None:
        whole.keys, whole.values = join(*(p.keys for p in parts)), join(*(p.values for p in parts))
        whole.offset = sum(part.offset for part in parts)
        mx.eval(whole.keys, whole.values)
    return whole


def _encode(layers: list[Any]) -> Encoded:
    arrays: dict[str, Array] = {}

    def describe(value: Any) -> object:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, mx.array) and value.size:
            arrays[name := str(len(arrays))] = value
            return ["array", name]
        if isinstance(value, mx.array):  # which safetensors cannot hold
            return ["empty", value.shape, str(value.dtype).rpartition(".")[2]]
        if type(value) in (list, tuple):
            return [type(value).__name__, *map(describe, value)]
        kind = _cache_class(type(value).__module__, type(value).__name__)
        own = {name: describe(held) for name, held in vars(value).items() if "fixserve" not in name}
        return ["cache", kind.__module__, kind.__name__, own]

    description = json.dumps(describe(layers))
    own = dict(arrays)
    arrays.clear()  # `describe` refers to itself, and would keep them until Python collects cycles
    return safetensors_parts(own, {"layers": description})


def _decode(encoded: bytes) -> list[Any]:
    arrays, metadata = load_safetensors(encoded)

    def build(described: Any) -> Any:
        match described:
            case ["array", name]:
                return arrays.pop(name)
            case ["empty", shape, dtype]:
                return mx.zeros(shape, getattr(mx, dtype.replace("bool", "bool_")))
            case ["list" | "tuple" as kind, *items]:
                return (list if kind == "list" else tuple)(map(build, items))
            case ["cache", module, name, own]:
                layer = object.__new__(_cache_class(module, name))
                vars(layer).update({key: build(held) for key, held in own.items()})
                return layer
        return described

    return [*build(json.loads(metadata["layers"]))]


def _cache_class(module: str, name: str) -> type[Any]:
    kind = getattr(sys.modules.get(module), name, None) if module.startswith(_HOMES) else None
    if not (isinstance(kind, type) and hasattr(kind, "state")):
        raise TypeError(f"{module}.{name} is no cache class of the server's")
    return kind
