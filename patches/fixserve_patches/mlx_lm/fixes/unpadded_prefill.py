"""Many recurrent models answer wrongly when prompts of unequal length start together.

Reads the prompts of a batch in steps that all of them can fill, so that no recurrent state takes in
padding.
"""

from itertools import groupby
from typing import Any

from fixserve import ModuleFix, Proceed, attached, temporarily
from fixserve_patches.mlx.adapter.cache_shape import holds_only_attention
from fixserve_patches.mlx_lm.adapter import cache_rows, generation, types
from fixserve_patches.mlx_lm.adapter.upstream import CACHE, STAGED, new_cache

FIX = ModuleFix(__name__, seams=(cache_rows.put_in_order, *generation.PROMPTS))

_PROMPT = 1


def _must_not_pad(generator: types.BatchGenerator) -> bool:
    return not attached(generator, "pads", lambda: holds_only_attention(new_cache(generator.model)))


def _fit_step(generator: types.BatchGenerator) -> None:
    """Each row reads a step's worth of its next segment, so the shortest one sets the step."""
    left = generation.unread_segments(generator)
    # A row with just its last token left goes on to generate.
    lengths = (len(segments[0]) for segments in left if segments[1:] or len(segments[0]) > 1)
    generator.prefill_step_size = min((generator.prefill_step_size, *filter(None, lengths)))


@FIX.around(generation.stepping, versions=STAGED)
def _next(proceed: Proceed[object], generator: types.BatchGenerator, /) -> object:
    if not (generation.has_prompts(generator) and _must_not_pad(generator)):
        return proceed()
    with temporarily(generator, "prefill_step_size", generator.prefill_step_size):
        _fit_step(generator)
        return proceed()


@FIX.after(generation.admitting)
def _make_batch(result: object, generator: types.BatchGenerator, /) -> None:
    """Rows are admitted in the middle of a step."""
    if _must_not_pad(generator):
        _fit_step(generator)


@FIX.before(CACHE.on(STAGED).function("BatchRotatingKVCache.make_mask"))
def _window_mask(window: object, /, N: int) -> None:
    """A step of one token rotates a window. The mask of a longer step takes it to be in order."""
    if N > 1:
        cache_rows.put_in_order(window)()


@FIX.around(generation.one_stage_prefill)
def _process_prompts(
    proceed: Proceed[types.OneStageBatch], generator: types.BatchGenerator, /, prompts: list[Any]
) -> object:
    if not _must_not_pad(generator):
        return proceed()
    groups = groupby(prompts, lambda prompt: len(prompt[_PROMPT]))
    batch, *others = (proceed(prompts=[*same]) for _, same in groups)
    for other in others:
        batch.extend(other)
    return batch
