"""A cache that disagrees with its offset or its tokens is recomputed, never made to fit."""

from typing import Any

from fixserve import Fix, record
from fixserve_patches.mlx_lm import cache_rows
from fixserve_patches.mlx_lm.history import recall_tokens
from fixserve_patches.mlx_lm.rows import Row, on_insert
from fixserve_patches.mlx_lm.upstream import Wrapped, issue, on_single_path, on_store
from fixserve_patches.mlx_shared.cache_shape import CacheMismatchError, find_flaw

ID = "mlx-lm.cache-merge-guard"


def _flaw_of_stored(cache: Any, token_count: int) -> str | None:
    return find_flaw(cache, token_count) if isinstance(cache, list) else None


def _store(
    wrapped: Wrapped, _: Any, /, model: Any, tokens: Any, prompt_cache: Any, *args: Any, **kw: Any
) -> None:
    if flaw := _flaw_of_stored(prompt_cache, len(tokens)):
        record(ID, "refused", f"did not store a cache: {flaw}")
    else:
        wrapped(model, tokens, prompt_cache, *args, **kw)


def _fetch(wrapped: Wrapped, _: Any, /, model: Any, tokens: Any) -> Any:
    cache, rest = wrapped(model, tokens)
    if flaw := _flaw_of_stored(cache, len(tokens) - len(rest)):
        record(ID, "retried", f"recomputing a prompt, because its cache is damaged: {flaw}")
        return None, tokens
    return cache, rest


def _check_row(row: Row) -> None:
    # No token count here: after a sparse prefill all_tokens is rightly longer than the cache.
    if not (flaw := find_flaw(row.cache or ())):
        return
    known = list(row.all_tokens or ()) or recall_tokens(row.cache)
    if not known:
        record(ID, "refused", f"a damaged cache came without its tokens: {flaw}")
        raise CacheMismatchError(flaw)
    record(ID, "retried", f"recomputing a prompt, because its cache is damaged: {flaw}")
    row.segments[0] = known + list(row.segments[0])
    row.cache = row.all_tokens = None


def _generate(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    if flaw := find_flaw(kwargs.get("prompt_cache") or ()):
        record(ID, "refused", f"a damaged cache was passed in: {flaw}")
        raise CacheMismatchError(flaw)
    return wrapped(*args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="Joining prompt caches in a batch raises a broadcast error or corrupts a row.",
    remedy=(
        "Makes merge, extend and extract right for wrapped, over-long and empty rows. A cache "
        "whose length disagrees with its offset or its tokens is dropped and recomputed."
    ),
    links=(issue(1141), "https://github.com/Blaizzy/mlx-vlm/issues/1900"),
    wraps=(
        *cache_rows.WRAPS,
        *on_store("insert_cache", _store),
        *on_store("fetch_nearest_cache", _fetch),
        *on_insert(_check_row),
        *on_single_path(_generate),
    ),
)
