"""No lazy graph grows with the reply, and a finished row does not keep its batch alive."""

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.core import Cache, mx
from fixserve_patches.features.mlx.cache_arrays import arrays_in, settle_steps, settler_of, unpin
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter import generation
from fixserve_patches.mlx_lm.adapter.types import Batch, BatchGenerator
from fixserve_patches.mlx_lm.adapter.upstream import ONE_STAGE, issue

ID = "mlx-lm.settle-caches"


def _staged_step(
    wrapped: Wrapped[object], batch: Batch, /, *args: object, **kwargs: object
) -> object:
    result = wrapped(*args, **kwargs)
    settler_of(batch).step(batch.prompt_cache)
    return result


def _one_stage_next(wrapped: Wrapped[object], generator: BatchGenerator, /) -> object:
    responses = wrapped()
    if (batch := generator.active_batch) is not None:
        settler_of(generator).step(batch.cache, batch.tokens)
    return responses


def _extract_states(wrapped: Wrapped[object], _: object, /, idx: int) -> object:
    row = wrapped(idx)
    unpin(row)
    return row


def _extract_cache(wrapped: Wrapped[Cache], _: object, /, idx: int) -> Cache:
    """Until its copy is made, a row holds on to the whole batch, for as long as it is stored."""
    cache = wrapped(idx)
    mx.async_eval(arrays_in(cache))
    return cache


FIX = Fix(
    id=ID,
    symptom="A long reply piles up pending operations until Metal runs out of buffers.",
    remedy=(
        "Evaluates every array of every cache each 16 steps. A row that leaves a batch is "
        "copied out at once, so that it does not pin the batch's memory."
    ),
    links=(issue(1845), issue(1641)),
    wraps=(
        generation.decoding(_staged_step),
        generation.stepping(_one_stage_next, ONE_STAGE),
        *generation.alone(settle_steps),
        generation.extracting_states(_extract_states),
        generation.extracting_row(_extract_cache),
    ),
)
