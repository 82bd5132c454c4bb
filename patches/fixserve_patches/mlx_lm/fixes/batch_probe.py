"""A model that would answer otherwise in a batch, or from a cache, is served without them."""

from functools import partial

from fixserve import Fix
from fixserve.events import set_note
from fixserve_patches.features.mlx.probe import Probe
from fixserve_patches.features.upstream import Wrapped, attached
from fixserve_patches.mlx_lm.adapter.cache_rows import WRITE_POSITION
from fixserve_patches.mlx_lm.adapter.server import Job, loading, taken_up
from fixserve_patches.mlx_lm.adapter.store import Entry, storing
from fixserve_patches.mlx_lm.adapter.types import ModelProvider
from fixserve_patches.mlx_lm.adapter.upstream import new_cache

ID = "mlx-lm.batch-probe"


def _load(
    wrapped: Wrapped[object], provider: ModelProvider, /, *args: object, **kw: object
) -> object:
    loaded = wrapped(*args, **kw)
    attached(provider.model, "needs_cold_runs", lambda: _probe(provider))
    return loaded


def _probe(provider: ModelProvider) -> bool:
    blank = partial(new_cache, provider.model)
    probe = Probe(provider.model, blank, provider.tokenizer, provider.is_distributed)
    is_batchable = provider.is_batchable and provider.draft_model is None
    cut_flaw = probe.flaw_when_cut()
    batch_flaw = probe.flaw_in_a_batch() if is_batchable and not cut_flaw else ""
    provider.is_batchable = is_batchable and not (cut_flaw or batch_flaw)
    set_note(ID, _note(cut_flaw, batch_flaw))
    return bool(cut_flaw)


def _needs_cold_runs(provider: ModelProvider) -> bool:
    return getattr(provider.model, "fixserve_needs_cold_runs", False)


def _note(cut_flaw: str, batch_flaw: str) -> str:
    if cut_flaw:
        return f"Serves one request at a time, with no prompt cache, because {cut_flaw}."
    return f"Serves one request at a time, because {batch_flaw}." if batch_flaw else ""


def _take_up(job: Job) -> None:
    job.cold |= _needs_cold_runs(job.provider)


def _may_store(entry: Entry) -> bool:
    return entry.job is None or not _needs_cold_runs(entry.job.provider)


FIX = Fix(
    id=ID,
    symptom="Some architectures give another answer beside a longer request, or fail in a batch.",
    remedy=(
        "Tries a few tokens as a model loads: alone, in parts, and in a batch. A model that "
        "differs is served one request at a time, and the status says why."
    ),
    seams=(WRITE_POSITION,),
    wraps=(loading(_load), taken_up(_take_up), storing(_may_store)),
)
