"""Replies do not say how much of the prompt was cached.

Adds usage.prompt_tokens_details.cached_tokens, as later releases have it.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx_lm.adapter.server import with_job
from fixserve_patches.mlx_lm.adapter.store import Entry, found
from fixserve_patches.shared.cached_tokens import report_cached_tokens

FIX = ModuleFix(__name__, affects="<0.31", reply_hooks=(report_cached_tokens,), wraps=[with_job])


@FIX.at(found)
def _note_cached_tokens(entry: Entry) -> None:
    if entry.job:
        entry.job.submission.usage.cached = entry.held
