"""A prompt equal to an earlier prompt plus its output ends the server.

Runs the last token again, from the nearest state that comes before it.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx_lm.adapter import server, store, upstream

FIX = ModuleFix(__name__, links=(upstream.issue(1215),), wraps=[server.with_job])


@FIX.at(store.searching)
def _leave_a_token(entry: store.Entry, search: store.Search, tokens: list[int]) -> None:
    search(tokens)
    # Other users of the store may rely on an exact hit, so only the server's lookups change.
    if entry.job is None or entry.cache is None or entry.held < len(tokens):
        return
    FIX.record("repaired", "stepped back from an exact hit, to leave a token to run")
    if upstream.caches.trim_prompt_cache(entry.cache, 1) == 1:
        entry.held -= 1
    elif len(tokens) > 1:
        search(tokens[:-1])
    else:
        entry.miss()
