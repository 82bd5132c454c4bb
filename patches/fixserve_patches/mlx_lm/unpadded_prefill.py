"""Prompts that are read together are never padded, where a state could take the padding in."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from fixserve import Fix, Seam, Wrap
from fixserve_patches.mlx_lm.upstream import CACHE, GENERATE, ONE_STAGE, STAGED, Wrapped, caches
from fixserve_patches.mlx_shared.cache_shape import holds_only_attention

ID = "mlx-lm.unpadded-prefill"

_PROMPT, _CACHE = 1, 3


def _must_not_pad(generator: Any) -> bool:
    if "fixserve_unpadded" not in vars(generator):
        cache = caches.make_prompt_cache(generator.model)
        generator.fixserve_unpadded = not holds_only_attention(cache)
    return bool(generator.fixserve_unpadded)


def _fit_step(generator: Any) -> None:
    """Each row reads a step's worth of its next segment, so the shortest one sets the step."""
    left: Iterable[list[Any]] = (row[0] for row in generator._currently_processing)
    # A row with just its last token left goes on to generate.
    lengths = (len(segments[0]) for segments in left if segments[1:] or len(segments[0]) > 1)
    generator.prefill_step_size = min((generator.prefill_step_size, *filter(None, lengths)))


def _next(wrapped: Wrapped, generator: Any, /) -> Any:
    is_reading = generator._currently_processing or generator._unprocessed_sequences
    if not (is_reading and _must_not_pad(generator)):
        return wrapped()
    usual = generator.prefill_step_size
    try:
        _fit_step(generator)
        return wrapped()
    finally:
        generator.prefill_step_size = usual


def _make_batch(wrapped: Wrapped, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Rows are admitted in the middle of a step."""
    batch = wrapped(*args, **kwargs)
    if _must_not_pad(generator):
        _fit_step(generator)
    return batch


def _window_mask(wrapped: Wrapped, window: Any, /, N: int, *args: Any, **kwargs: Any) -> Any:  # noqa: N803
    """A step of one token rotates a window. The mask of a longer step takes it to be in order."""
    if N > 1:
        window._temporal_order()
    return wrapped(N, *args, **kwargs)


def _process_prompts(wrapped: Wrapped, generator: Any, /, prompts: list[Any]) -> Any:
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
    seams=(Seam(f"{CACHE}:BatchRotatingKVCache._temporal_order"),),
    wraps=(
        Wrap(f"{GENERATE}:BatchGenerator._next", _next, versions=STAGED),
        Wrap(f"{GENERATE}:BatchGenerator._make_batch", _make_batch, versions=STAGED),
        Wrap(
            f"{CACHE}:BatchRotatingKVCache.make_mask",
            _window_mask,
            parameters=("N",),
            versions=STAGED,
        ),
        Wrap(
            f"{GENERATE}:BatchGenerator._process_prompts",
            _process_prompts,
            parameters=("prompts",),
            versions=ONE_STAGE,
        ),
    ),
)
