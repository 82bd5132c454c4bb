"""Reads safetensors from bytes, and makes them one array at a time.

`mx.load` would read them on a thread of MLX's that needs the GIL. Any other thread that waits for
MLX with the GIL held, as in `mx.clear_cache`, then hangs the process. The safetensors package
gives no metadata for bytes. `mx.save_safetensors` would hold the GIL for a whole file.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from fixserve_patches.mlx.adapter.core import Array, mx

# How safetensors and MLX begin the name of each kind of type, as in BF16 and bfloat16.
_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool_"}
_LENGTH_BYTES = 8


def load_safetensors(encoded: bytes) -> tuple[dict[str, Array], dict[str, str]]:
    """Return the evaluated arrays and the metadata in the content of a safetensors file."""
    start = _LENGTH_BYTES + int.from_bytes(encoded[:_LENGTH_BYTES], "little")
    header = json.loads(encoded[_LENGTH_BYTES:start])
    data = memoryview(encoded)[start:]
    metadata = header.pop("__metadata__")
    arrays = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        raw = mx.array(data[begin:end])  # type: ignore[arg-type]
        arrays[name] = raw.view(_type_named(entry["dtype"])).reshape(entry["shape"])
    mx.eval(arrays)
    return arrays, metadata


def safetensors_parts(
    arrays: dict[str, Array], metadata: dict[str, str]
) -> Iterator[bytes | memoryview]:
    """Yield the header, and then the bytes of each array, which is evaluated only then."""
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for name, array in arrays.items():
        offsets = [start, start + array.nbytes]
        header[name] = {"dtype": _name_of(array), "shape": array.shape, "data_offsets": offsets}
        start += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    yield len(text).to_bytes(_LENGTH_BYTES, "little") + text
    while arrays:
        array = arrays.pop(next(iter(arrays)))
        flat = mx.contiguous(array.reshape(-1)).view(mx.uint8)
        mx.eval(flat)
        yield memoryview(flat)  # type: ignore[arg-type]


def _type_named(name: str) -> Any:
    """Return MLX's type for what safetensors calls one."""
    return getattr(mx, re.sub("[A-Z]+", lambda kind: _KINDS[kind[0]], name))


def _name_of(array: Array) -> str:
    """Return what safetensors calls an array's type."""
    name = str(array.dtype).rpartition(".")[2]
    short = {kind.rstrip("_"): letters for letters, kind in _KINDS.items()}
    return re.sub("[a-z]+", lambda kind: short[kind[0]], name)
