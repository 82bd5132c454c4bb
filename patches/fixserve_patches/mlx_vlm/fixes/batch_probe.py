"""Some architectures give another answer beside a longer request.

Tries a few tokens alone and in a batch, before a model's first request. One that differs is served
one request at a time, if need be without the prompt cache, and the status says why.
"""

from typing import Any

from fixserve import Changes, ModuleFix, attached, set_note
from fixserve_patches.mlx.probe import Probe
from fixserve_patches.mlx_vlm.adapter.generation import making_generator
from fixserve_patches.mlx_vlm.adapter.upstream import (
    STAGED,
    WRITE_POSITION,
    has_ranks,
    new_cache,
    state_kept,
)

FIX = ModuleFix(__name__, affects=STAGED, serving=True, seams=(WRITE_POSITION,))

_IN_TURN: dict[str, object] = {"completion_batch_size": 1, "prefill_batch_size": 1}


def _flaws_of(model: Any, processor: Any) -> tuple[str, str]:
    """In a batch, and on a hit of the prompt cache."""
    if has_ranks() or not all(hasattr(layer, "merge") for layer in new_cache(model)):
        return "", ""
    with state_kept(model):
        tokenizer = getattr(processor, "tokenizer", processor)
        probe = Probe(model, lambda: new_cache(model), tokenizer, is_distributed=False)
        # Some language models here cannot run on tokens alone, which says nothing of a batch.
        flaw = "" if probe.failure else probe.flaw_in_a_batch()
        return flaw, flaw and probe.flaw_in_a_batch_of_one()


@FIX.before(making_generator)
def _new_generator(model: object, processor: object, apc_manager: object = None) -> Changes:
    flaw, on_a_hit = attached(model, "batch_flaws", lambda: _flaws_of(model, processor))
    if on_a_hit and apc_manager is not None:
        note = f"Serves one request at a time, with no prompt cache, because {on_a_hit}."
        set_note(FIX.id, note)
        return _IN_TURN | {"apc_manager": None}
    set_note(FIX.id, flaw and f"Serves one request at a time, because {flaw}.")
    return _IN_TURN if flaw else None
