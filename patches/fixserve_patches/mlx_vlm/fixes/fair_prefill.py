"""While one prompt is read, every other stream waits for each whole step of it.

Reads it in steps of under half a second for as long as a reply is being written.
"""

import time
from contextlib import AbstractContextManager, nullcontext

from fixserve import ModuleFix, Proceed, Scoped, temporarily
from fixserve_patches.mlx.adapter.core import is_a_rank
from fixserve_patches.mlx.fairness import new_pace
from fixserve_patches.mlx.prefill import prefill_owner
from fixserve_patches.mlx_vlm.adapter import generation, types, upstream
from fixserve_patches.mlx_vlm.state import batch_state, model_state
from fixserve_patches.shared.pacing import Pace

FIX = ModuleFix(
    __name__,
    serving=True,
    affects=upstream.STAGED,
    requires=("mlx-vlm.graceful-decode",),
    seams=(*generation.STEPS, *generation.BATCHES),
)

_pace = Scoped[Pace]()


@FIX.around(generation.advancing, generation.only_prefilling)
def _note_replies(proceed: Proceed[object], generator: types.BatchGenerator, /) -> object:
    if read_ahead := model_state(generator.model).read_ahead:
        with _pace.set(read_ahead.pace):
            return proceed()
    state = batch_state(generator)
    # A program's own batch has no streams. Ranks must cut a prompt alike, and their clocks differ.
    if not (prefill_owner.get() and generation.reply_batch(generator).uids) or is_a_rank():
        return proceed()
    if state.pace is None or not generation.is_reading_a_prompt(generator):
        state.pace = new_pace()  # the next prompt's tokens may take far longer
    with _pace.set(state.pace):
        return proceed()


def _in_short_steps(batch: types.Batch) -> AbstractContextManager[None]:
    pace = _pace.get()
    if pace is None or not batch.prefill_step_size:  # some models cannot be read in parts
        return nullcontext()
    step = min(batch.prefill_step_size, max(pace.step // len(batch.uids), 2))
    return temporarily(batch, "prefill_step_size", step)


@FIX.around(generation.PROMPT_BATCH.function("needs_processing"))
def _leave_a_short_rest(proceed: Proceed[bool], batch: types.Batch, /) -> bool:
    """Ask with the short step, since older releases read any rest of up to one step at once."""
    with _in_short_steps(batch):
        return proceed()


@FIX.around(generation.prefilling)
def _take_a_short_step(proceed: Proceed[int], batch: types.Batch, /) -> int:
    began = time.monotonic()
    with _in_short_steps(batch):
        count = proceed()
    if pace := _pace.get():
        pace.note(count * len(batch.uids), time.monotonic() - began)
    return count
