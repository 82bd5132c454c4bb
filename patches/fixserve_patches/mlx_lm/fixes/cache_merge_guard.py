"""A cache that disagrees with its offset or its tokens is recomputed, never made to fit."""

from typing import Any

from fixserve import Fix, record
from fixserve_patches.features.mlx.adapter.cache_shape import CacheMismatchError, find_flaw
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter import cache_rows
from fixserve_patches.mlx_lm.adapter.generation import alone
from fixserve_patches.mlx_lm.adapter.history import recall_tokens
from fixserve_patches.mlx_lm.adapter.rows import Row, entering
from fixserve_patches.mlx_lm.adapter.store import Entry, Search, searching, storing
from fixserve_patches.mlx_lm.adapter.upstream import issue

ID = "mlx-lm.cache-merge-guard"


def _flaw_of(entry: Entry, token_count: int) -> str | None:
    return find_flaw(entry.cache, token_count) if isinstance(entry.cache, list) else None


def _may_store(entry: Entry) -> bool:
    if flaw := _flaw_of(entry, len(entry.tokens)):
        record(ID, "refused", f"did not store a cache: {flaw}")
    return not flaw


def _search(entry: Entry, search: Search, tokens: list[int]) -> None:
    search(tokens)
    if flaw := _flaw_of(entry, entry.held):
        record(ID, "retried", f"recomputing a prompt, because its cache is damaged: {flaw}")
        entry.miss()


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


def _generate(wrapped: Wrapped[object], _: None, /, *args: object, **kwargs: Any) -> object:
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
    seams=cache_rows.PLAIN_ROWS,
    wraps=(
        *cache_rows.WRAPS,
        storing(_may_store),
        searching(_search),
        entering(_check_row),
        *alone(_generate),
    ),
)
