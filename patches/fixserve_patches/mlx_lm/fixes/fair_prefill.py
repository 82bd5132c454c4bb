"""While one prompt is read, every other stream waits for a whole step of 2,048 tokens.

Reads it in steps of under half a second for as long as a reply is being written.
"""

import time

from fixserve import ModuleFix, Proceed, temporarily
from fixserve_patches.mlx.fairness import new_pace
from fixserve_patches.mlx_lm.adapter import generation, server, types, upstream
from fixserve_patches.mlx_lm.adapter.state import batch_state

FIX = ModuleFix(
    __name__,
    affects=upstream.STAGED,
    seams=generation.ROWS,
    wraps=[server.with_job],
)


@FIX.around(generation.stepping)
def _take_short_steps(proceed: Proceed[object], generator: types.BatchGenerator, /) -> object:
    job = server.current_job()
    # Ranks must cut a prompt alike, and their clocks differ.
    if job is None or job.provider.is_distributed:
        return proceed()
    state = batch_state(generator)
    if not (generation.reply_batch(generator).uids and generation.has_prompts(generator)):
        state.pace = None  # the next prompt's tokens may take far longer
        return proceed()
    state.pace = state.pace or new_pace()
    rows = generation.count_of_next_prompts(generator)
    step = min(generator.prefill_step_size, max(state.pace.step // rows, 2))
    began = time.monotonic()
    unread = generation.count_of_unread_tokens(generator)
    with temporarily(generator, "prefill_step_size", step):
        result = proceed()
    read = unread - generation.count_of_unread_tokens(generator)
    state.pace.note(read, time.monotonic() - began)
    return result
