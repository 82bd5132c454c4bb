"""Some architectures give another answer beside a longer request.

Tries a few tokens alone and in a batch, before a model's first request. One that differs is served
one request at a time, if need be without the prompt cache, and the status says why.
"""

from functools import partial
from typing import Any

from fixserve import Changes, ModuleFix, set_note
from fixserve_patches.mlx.probe import Probe
from fixserve_patches.mlx_vlm.adapter import generation, upstream
from fixserve_patches.mlx_vlm.state import BatchFlaws, model_state

FIX = ModuleFix(__name__, affects=upstream.STAGED, serving=True, seams=(upstream.WRITE_POSITION,))

_ONE_AT_A_TIME: dict[str, object] = {"completion_batch_size": 1, "prefill_batch_size": 1}


@FIX.before(generation.making_generator)
def _limit_batch(model: object, processor: object, apc_manager: object = None) -> Changes:
    """Give a model that fails the probe a batch of one, and no prompt cache if that fails too."""
    state = model_state(model)
    if state.batch_flaws is None:
        state.batch_flaws = _probe(model, processor)
    flaws = state.batch_flaws
    if flaws.on_a_cache_hit and apc_manager is not None:
        why = flaws.on_a_cache_hit
        set_note(FIX.id, f"Serves one request at a time, with no prompt cache, because {why}.")
        return _ONE_AT_A_TIME | {"apc_manager": None}
    if flaws.in_a_batch:
        set_note(FIX.id, f"Serves one request at a time, because {flaws.in_a_batch}.")
        return _ONE_AT_A_TIME
    set_note(FIX.id, "")
    return None


def _probe(model: Any, processor: Any) -> BatchFlaws:
    """Run a few tokens alone and in a batch, and return how the results differ."""
    new_cache = partial(upstream.new_cache, model)
    if upstream.has_ranks() or not all(hasattr(layer, "merge") for layer in new_cache()):
        return BatchFlaws()
    with upstream.state_kept(model):
        probe = Probe(model, new_cache, upstream.tokenizer_of(processor), is_distributed=False)
        # Some language models here cannot run on tokens alone, which says nothing of a batch.
        if probe.failure:
            return BatchFlaws()
        flaw = probe.flaw_in_a_batch()
        return BatchFlaws(flaw, probe.flaw_in_a_batch_of_one()) if flaw else BatchFlaws()
