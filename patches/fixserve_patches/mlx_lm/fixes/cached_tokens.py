"""Replies say how many prompt tokens came from the cache."""

from fixserve import Fix
from fixserve_patches.features.cached_tokens import SYMPTOM, report_cached_tokens
from fixserve_patches.mlx_lm.adapter.server import with_job
from fixserve_patches.mlx_lm.adapter.store import Entry, found

ID = "mlx-lm.cached-tokens"


def _note(entry: Entry) -> None:
    if entry.job and (submission := entry.job.submission):
        submission.usage.cached = entry.held


FIX = Fix(
    id=ID,
    symptom=SYMPTOM,
    remedy="Adds usage.prompt_tokens_details.cached_tokens, as later releases have it.",
    affects="<0.31",
    reply_hooks=(report_cached_tokens,),
    wraps=(with_job, found(_note)),
)
