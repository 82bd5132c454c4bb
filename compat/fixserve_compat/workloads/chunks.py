"""The case of chunked attention, for both MLX libraries."""

from importlib import import_module
from typing import Any

from fixserve_compat import Check, Evidence, Lab

_CHUNK = 300


def rows_missing_from_chunks(package: str) -> list[int]:
    """Fill a chunked cache as Llama 4 does. Return each position that lacks part of its chunk."""
    import mlx.core as mx

    cache = import_module(f"{package}.models.cache").ChunkedKVCache(_CHUNK)
    position = 0
    missing = []
    for size in (270, *[1] * 100, 200, 7, *[1] * 400):
        rows = mx.arange(position, position + size).reshape(1, 1, size, 1)
        cache.maybe_trim_front()
        keys, _ = cache.update_and_fetch(rows, rows)
        needed = list(range(position - position % _CHUNK, position + size))
        if keys.reshape(-1).tolist()[-len(needed) :] != needed:
            missing.append(position)
        position += size
    return missing


def whole_chunks(lab: Lab) -> Evidence:
    """The library's chunked cache is filled in long and short steps, over three chunks."""
    package = lab.environment.server.name.replace("-", "_")
    missing: Any = lab.call(rows_missing_from_chunks, package)
    yield Check("every token sees its whole chunk", not missing, f"not those at {missing[:5]}")
