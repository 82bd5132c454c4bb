"""Prompts that are read together are never padded, where a state could take the padding in."""

from itertools import groupby
from typing import Any

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.cache_shape import holds_only_attention
from fixserve_patches.features.upstream import Wrapped, attached
from fixserve_patches.mlx_lm.adapter import generation
from fixserve_patches.mlx_lm.adapter.cache_rows import WINDOW_ORDER, put_in_order
from fixserve_patches.mlx_lm.adapter.types import BatchGenerator, OneStageBatch
from fixserve_patches.mlx_lm.adapter.upstream import CACHE, STAGED, new_cache

ID = "mlx-lm.unpadded-prefill"

_PROMPT = 1


def _must_not_pad(generator: BatchGenerator) -> bool:
    return not attached(generator, "pads", lambda: holds_only_attention(new_cache(generator.model)))


def _fit_step(generator: BatchGenerator) -> None:
    """Each row reads a step's worth of its next segment, so the shortest one sets the step."""
    left = generation.unread_segments(generator)
    # A row with just its last token left goes on to generate.
    lengths = (len(segments[0]) for segments in left if segments[1:] or len(segments[0]) > 1)
    generator.prefill_step_size = min((generator.prefill_step_size, *filter(None, lengths)))


def _next(wrapped: Wrapped[object], generator: BatchGenerator, /) -> object:
    if not (generation.has_prompts(generator) and _must_not_pad(generator)):
        return wrapped()
    usual = generator.prefill_step_size
    try:
        _fit_step(generator)
        return wrapped()
    finally:
        generator.prefill_step_size = usual


def _make_batch(
    wrapped: Wrapped[object], generator: BatchGenerator, /, *args: object, **kw: object
) -> object:
    """Rows are admitted in the middle of a step."""
    batch = wrapped(*args, **kw)
    if _must_not_pad(generator):
        _fit_step(generator)
    return batch


def _window_mask(
    wrapped: Wrapped[object],
    window: object,
    /,
    N: int,
    *args: object,
    **kw: object,
) -> object:
    """A step of one token rotates a window. The mask of a longer step takes it to be in order."""
    if N > 1:
        put_in_order(window)
    return wrapped(N, *args, **kw)


def _process_prompts(
    wrapped: Wrapped[OneStageBatch], generator: BatchGenerator, /, prompts: list[Any]
) -> object:
    if not _must_not_pad(generator):
        return wrapped(prompts)
    batch, *others = (wrapped([*same]) for _, same in groupby(prompts, lambda p: len(p[_PROMPT])))
    for other in others:
        batch.extend(other)
    return batch


FIX = Fix(
    id=ID,
    symptom="Many recurrent models answer wrongly when prompts of unequal length start together.",
    remedy=(
        "Reads the prompts of a batch in steps that all of them can fill, so that no recurrent "
        "state takes in padding."
    ),
    seams=(*WINDOW_ORDER, *generation.PROMPTS),
    wraps=(
        generation.stepping(_next, STAGED),
        generation.admitting(_make_batch),
        generation.one_stage_prefill(_process_prompts),
        CACHE.on(STAGED).wrap("BatchRotatingKVCache.make_mask", _window_mask, "N"),
    ),
)
