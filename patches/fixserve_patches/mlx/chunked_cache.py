"""Keeps the rows that chunked attention needs. Both MLX servers have the same cache class."""

from typing import Any

from fixserve import Proceed


def trim_only_filled_rows(proceed: Proceed[None], cache: Any, /) -> None:
    """Wrap `maybe_trim_front`, which takes the buffer's unused end for rows that it has kept."""
    filled = cache.offset - cache.start_position
    if filled <= cache.chunk_size:
        return
    cache.keys = cache.keys[..., :filled, :]
    cache.values = cache.values[..., :filled, :]
    proceed()
