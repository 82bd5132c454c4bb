"""Builds cache rows by hand and puts them through merge, extend and extract."""

from typing import Any

from fixserve_compat.mlx_lm.inside.driver import cache_module

_WINDOW = 64
# How a row came to be: the sizes of its updates, and then how much was trimmed.
_HISTORIES = {
    "short": ([5], 0),
    "wrapped": ([40] + [1] * 50, 0),
    "over-long": ([100], 0),
    "emptied": ([5], 5),
    "empty": ([], 0),
}


def _entries(start: int, count: int, rows: int = 1) -> Any:
    """Return keys whose values are their own positions, counted from 1."""
    import mlx.core as mx

    positions = mx.arange(start + 1, start + count + 1).astype(mx.float16)
    return mx.broadcast_to(positions[None, None, :, None], (rows, 1, count, 2))


def _row(history: str, windowed: bool) -> Any:
    caches = cache_module()
    row = caches.RotatingKVCache(_WINDOW) if windowed else caches.KVCache()
    updates, trimmed = _HISTORIES[history]
    for count in updates:
        row.update_and_fetch(_entries(row.offset, count), _entries(row.offset, count))
    if trimmed:
        row.trim(trimmed)
    return row


def _contents(row: Any, windowed: bool) -> list[int]:
    if row.keys is None:
        return []
    keys = row._temporal_order(row.keys)[..., -_WINDOW:, :] if windowed else row.keys
    return [int(key) for key in keys[0, 0, : row.offset, 0].tolist()]


def joined_wrongly(windowed: bool, left: list[str], right: list[str]) -> str:
    """Merge `left`, extend it by the merged `right`, add a token, and extract every row.

    Return what went wrong, or an empty text.
    """
    import mlx.core as mx

    try:
        kind = type(_row("empty", windowed))
        batch = kind.merge([_row(history, windowed) for history in left])
        if right:
            batch.extend(kind.merge([_row(history, windowed) for history in right]))
        lengths = [_row(history, windowed).offset for history in left + right]
        token = mx.concatenate([_entries(length, 1) for length in lengths])
        batch.update_and_fetch(token, token)
        for index, length in enumerate(lengths):
            row = batch.extract(index)
            expected = list(range(1, length + 2))
            if _contents(row, windowed) != (expected[-_WINDOW:] if windowed else expected):
                return f"row {index} came back with other contents"
            if row.keys.dtype != mx.float16:
                return f"row {index} came back as {row.keys.dtype}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def all_joins(joins: list[list[Any]]) -> list[str]:
    return [joined_wrongly(*join) for join in joins]


def merge_short_row() -> str:
    """Merge a row with 8 entries under an offset of 8777, as was reported from LM Studio."""
    caches = cache_module()
    row = caches.RotatingKVCache(16384)
    row.update_and_fetch(_entries(0, 8), _entries(0, 8))
    row.offset = 8777
    return f"padded to {caches.BatchRotatingKVCache.merge([row]).keys.shape[2]} rows"
