"""Reads safetensors from bytes, and makes them one array at a time.

`mx.load` would read them on a thread of MLX's that needs the GIL. Any other thread that waits for
MLX with the GIL held, as in `mx.clear_cache`, then hangs the process. The safetensors package
gives no metadata for bytes. `mx.save_safetensors` would hold the GIL for a whole file.
"""

import json
import re
from collections.abc import Iterator

from fixserve_patches.mlx.adapter.core import Array, mx

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool_"}
_LENGTH_BYTES = 8


def load_safetensors(encoded: bytes) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays, evaluated, and the metadata."""
    start = _LENGTH_BYTES + int.from_bytes(encoded[:_LENGTH_BYTES], "little")
    header, data = json.loads(encoded[_LENGTH_BYTES:start]), memoryview(encoded)[start:]
    metadata, arrays = header.pop("__metadata__"), {}
    for name, entry in header.items():
        dtype = getattr(mx, re.sub("[A-Z]+", lambda kind: _KINDS[kind[0]], entry["dtype"]))
        own = mx.array(data[slice(*entry["data_offsets"])])  # type: ignore[arg-type]
        arrays[name] = own.view(dtype).reshape(entry["shape"])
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


def _name_of(array: Array) -> str:
    """Return what safetensors calls an array's type."""
    name = str(array.dtype).rpartition(".")[2]
    short = {kind.rstrip("_"): letters for letters, kind in _KINDS.items()}
    return re.sub("[a-z]+", lambda kind: short[kind[0]], name)
