"""Many recurrent models answer wrongly when prompts of unequal length start together.

Reads the prompts of a batch in steps that all of them can fill, so that no recurrent state takes in
padding.
"""

from itertools import groupby
from typing import Any

from fixserve import ModuleFix, Proceed, temporarily
from fixserve_patches.mlx.adapter.cache_shape import holds_only_attention
from fixserve_patches.mlx_lm.adapter import cache_rows, generation, types
from fixserve_patches.mlx_lm.adapter.state import batch_state
from fixserve_patches.mlx_lm.adapter.upstream import CACHE, STAGED, new_cache

FIX = ModuleFix(__name__, seams=(cache_rows.put_in_order, *generation.PROMPTS))

# This is a place in the tuple of a prompt that waits for a one-stage batch.
_PROMPT = 1


def _can_pad(generator: types.BatchGenerator) -> bool:
    state = batch_state(generator)
    if state.can_pad is None:
        state.can_pad = holds_only_attention(new_cache(generator.model))
    return state.can_pad


def _fit_step(generator: types.BatchGenerator) -> None:
    """Shrink the step to the shortest next segment, since each row reads a step's worth of that."""
    for segments in generation.unread_segments(generator):
        length = len(segments[0])
        # A row with just its last token left goes on to generate.
        has_only_last_token = len(segments) == 1 and length == 1
        if length > 0 and not has_only_last_token:
            generator.prefill_step_size = min(generator.prefill_step_size, length)


@FIX.around(generation.stepping, versions=STAGED)
def _step_without_padding(proceed: Proceed[object], generator: types.BatchGenerator, /) -> object:
    if not generation.has_prompts(generator) or _can_pad(generator):
        return proceed()
    with temporarily(generator, "prefill_step_size", generator.prefill_step_size):
        _fit_step(generator)
        return proceed()


@FIX.after(generation.admitting)
def _fit_step_to_new_rows(result: object, generator: types.BatchGenerator, /) -> None:
    """Fit the step again, since rows are admitted in the middle of it."""
    if not _can_pad(generator):
        _fit_step(generator)


@FIX.before(CACHE.on(STAGED).function("BatchRotatingKVCache.make_mask"))
def _put_window_in_order(window: object, /, N: int) -> None:
    """Undo the rotation from a step of one token, as the mask of a longer step expects."""
    if N > 1:
        cache_rows.put_in_order(window)()


@FIX.around(generation.one_stage_prefill)
def _read_equal_lengths_together(
    proceed: Proceed[types.OneStageBatch], generator: types.BatchGenerator, /, prompts: list[Any]
) -> object:
    if _can_pad(generator):
        return proceed()
    groups = groupby(prompts, lambda prompt: len(prompt[_PROMPT]))
    batch, *others = [proceed(prompts=list(group)) for _, group in groups]
    for other in others:
        batch.extend(other)
    return batch
