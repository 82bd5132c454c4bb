"""Joining prompt caches in a batch raises a broadcast error or corrupts a row.

Makes merge, extend and extract right for wrapped, over-long and empty rows. A cache whose length
disagrees with its offset or its tokens is dropped and recomputed.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx.adapter.cache_shape import CacheMismatchError, find_flaw
from fixserve_patches.mlx.adapter.core import Cache
from fixserve_patches.mlx_lm.adapter import cache_rows, generation, history, rows, store, upstream

_REPORTS = (upstream.issue(1141), "https://github.com/Blaizzy/mlx-vlm/issues/1900")
FIX = ModuleFix(__name__, links=_REPORTS, seams=cache_rows.PLAIN_ROWS, wraps=[*cache_rows.WRAPS])


def _flaw_of(entry: store.Entry, token_count: int) -> str | None:
    """Return what is wrong with an entry's cache that should hold so many tokens, if anything."""
    return find_flaw(entry.cache, token_count) if isinstance(entry.cache, list) else None


@FIX.at(store.checking)
def _may_store(entry: store.Entry) -> bool:
    if flaw := _flaw_of(entry, len(entry.tokens)):
        FIX.record("refused", f"did not store a cache: {flaw}")
    return not flaw


@FIX.at(store.searching)
def _drop_damaged_hit(entry: store.Entry, search: store.Search, tokens: list[int]) -> None:
    search(tokens)
    if flaw := _flaw_of(entry, entry.held):
        FIX.record("retried", f"recomputing a prompt, because its cache is damaged: {flaw}")
        entry.miss()


@FIX.at(rows.entering)
def _check_row(row: rows.Row) -> None:
    """Have a row whose cache is damaged read its whole conversation again."""
    # No token count here: after a sparse prefill all_tokens is rightly longer than the cache.
    flaw = find_flaw(row.cache or ())
    if not flaw:
        return
    known = list(row.all_tokens or ()) or history.recall_tokens(row.cache)
    if not known:
        FIX.record("refused", f"a damaged cache came without its tokens: {flaw}")
        raise CacheMismatchError(flaw)
    FIX.record("retried", f"recomputing a prompt, because its cache is damaged: {flaw}")
    row.segments[0] = known + list(row.segments[0])
    row.cache = None
    row.all_tokens = None


@FIX.before(*generation.ALONE)
def _refuse_damaged_cache(prompt_cache: Cache | None = None) -> None:
    if flaw := find_flaw(prompt_cache or ()):
        FIX.record("refused", f"a damaged cache was passed in: {flaw}")
        raise CacheMismatchError(flaw)
