"""A prompt that is cached to its last token still gets an answer."""

from fixserve import Fix, record
from fixserve_patches.mlx_lm.adapter.server import with_job
from fixserve_patches.mlx_lm.adapter.store import Entry, Search, searching
from fixserve_patches.mlx_lm.adapter.upstream import caches, issue

ID = "mlx-lm.exact-cache-hit"


def _search(entry: Entry, search: Search, tokens: list[int]) -> None:
    search(tokens)
    # Other users of the store may rely on an exact hit, so only the server's lookups change.
    if entry.job is None or entry.cache is None or entry.held < len(tokens):
        return
    record(ID, "repaired", "stepped back from an exact hit, to leave a token to run")
    if caches.trim_prompt_cache(entry.cache, 1) == 1:
        entry.held -= 1
    elif len(tokens) > 1:
        search(tokens[:-1])
    else:
        entry.miss()


FIX = Fix(
    id=ID,
    symptom="A prompt equal to an earlier prompt plus its output ends the server.",
    remedy="Runs the last token again, from the nearest state that comes before it.",
    links=(issue(1215),),
    wraps=(with_job, searching(_search)),
)
