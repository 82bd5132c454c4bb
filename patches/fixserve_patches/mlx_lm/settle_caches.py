"""No lazy graph grows with the reply, and a finished row does not keep its batch alive."""

from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm.upstream import (
    CACHE,
    GENERATE,
    ONE_STAGE,
    STAGED,
    Wrapped,
    issue,
    mx,
    on_extract,
    on_single_path,
)
from fixserve_patches.mlx_shared.cache_arrays import arrays_in, settle_steps, settler_of, unpin

ID = "mlx-lm.settle-caches"


def _staged_step(wrapped: Wrapped, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    settler_of(batch).step(batch.prompt_cache)
    return result


def _one_stage_next(wrapped: Wrapped, generator: Any, /) -> Any:
    responses = wrapped()
    if (batch := generator.active_batch) is not None:
        settler_of(generator).step(batch.cache, batch.tokens)
    return responses


def _extract_states(wrapped: Wrapped, _: Any, /, idx: int) -> Any:
    row = wrapped(idx)
    unpin(row)
    return row


def _extract_cache(wrapped: Wrapped, _: Any, /, idx: int) -> Any:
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
        Wrap(f"{GENERATE}:GenerationBatch._step", _staged_step, versions=STAGED),
        Wrap(f"{GENERATE}:BatchGenerator._next", _one_stage_next, versions=ONE_STAGE),
        *on_single_path(settle_steps),
        Wrap(f"{CACHE}:ArraysCache.extract", _extract_states, parameters=("idx",)),
        *on_extract(_extract_cache),
    ),
)
