"""Some architectures give another answer beside a longer request, or fail in a batch.

Tries a few tokens as a model loads: alone, in parts, and in a batch. A model that differs is served
one request at a time, and the status says why.
"""

from functools import partial

from fixserve import ModuleFix, attached, set_note
from fixserve_patches.mlx.probe import Probe
from fixserve_patches.mlx_lm.adapter import cache_rows, server, store, types, upstream

FIX = ModuleFix(__name__, seams=(cache_rows.WRITE_POSITION,))


@FIX.after(server.loading)
def _load(result: object, provider: types.ModelProvider, /) -> None:
    attached(provider.model, "needs_cold_runs", lambda: _probe(provider))


def _probe(provider: types.ModelProvider) -> bool:
    blank = partial(upstream.new_cache, provider.model)
    probe = Probe(provider.model, blank, provider.tokenizer, provider.is_distributed)
    is_batchable = provider.is_batchable and provider.draft_model is None
    cut_flaw = probe.flaw_when_cut()
    batch_flaw = probe.flaw_in_a_batch() if is_batchable and not cut_flaw else ""
    provider.is_batchable = is_batchable and not (cut_flaw or batch_flaw)
    flaw, how = cut_flaw or batch_flaw, ", with no prompt cache" * bool(cut_flaw)
    set_note(FIX.id, flaw and f"Serves one request at a time{how}, because {flaw}.")
    return bool(cut_flaw)


def _needs_cold_runs(provider: types.ModelProvider) -> bool:
    return getattr(provider.model, "fixserve_needs_cold_runs", False)


@FIX.at(server.taken_up)
def _take_up(job: server.Job) -> None:
    job.cold |= _needs_cold_runs(job.provider)


@FIX.at(store.storing)
def _may_store(entry: store.Entry) -> bool:
    return entry.job is None or not _needs_cold_runs(entry.job.provider)
