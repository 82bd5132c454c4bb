"""Reads safetensors from bytes.

`mx.load` would read them on a thread of MLX's that needs the GIL. Any other thread that waits for
MLX with the GIL held, as in `mx.clear_cache`, then hangs the process. The safetensors package
gives no metadata for bytes.
"""

import json
import re

from fixserve_patches.features.mlx.adapter.core import Array, mx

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
