"""Some architectures give another answer beside a longer request, or fail in a batch.

Tries a few tokens as a model loads: alone, in parts, and in a batch. A model that differs is served
one request at a time, and the status says why.
"""

from functools import partial

from fixserve import ModuleFix, set_note
from fixserve_patches.mlx.probe import Probe
from fixserve_patches.mlx_lm.adapter import cache_rows, server, store, types, upstream
from fixserve_patches.mlx_lm.adapter.state import model_state

FIX = ModuleFix(__name__, seams=(cache_rows.WRITE_POSITION,))


@FIX.after(server.loading)
def _probe_new_model(result: object, provider: types.ModelProvider, /) -> None:
    state = model_state(provider.model)
    if state.needs_cold_runs is not None:
        return
    make_cache = partial(upstream.new_cache, provider.model)
    probe = Probe(provider.model, make_cache, provider.tokenizer, provider.is_distributed)
    is_batchable = provider.is_batchable and provider.draft_model is None

    cut_flaw = probe.flaw_when_cut()
    if cut_flaw:
        note = f"Serves one request at a time, with no prompt cache, because {cut_flaw}."
    elif is_batchable and (batch_flaw := probe.flaw_in_a_batch()):
        note = f"Serves one request at a time, because {batch_flaw}."
    else:
        note = ""
    provider.is_batchable = is_batchable and not note
    state.needs_cold_runs = bool(cut_flaw)
    set_note(FIX.id, note)


@FIX.at(server.taken_up)
def _skip_the_store(job: server.Job) -> None:
    if job.model_state.needs_cold_runs:
        job.cold = True


@FIX.at(store.checking)
def _may_store(entry: store.Entry) -> bool:
    return entry.job is None or not entry.job.model_state.needs_cold_runs
