"""A long reply piles up pending operations until Metal runs out of buffers.

Evaluates every array of every cache each 16 steps. A row that leaves a batch is copied out at once,
so that it does not pin the batch's memory.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx.adapter.core import Cache, mx
from fixserve_patches.mlx.cache_arrays import arrays_in, settle_steps, settler_of, unpin
from fixserve_patches.mlx_lm.adapter import generation, types, upstream

FIX = ModuleFix(__name__, links=(upstream.issue(1845), upstream.issue(1641)))
FIX.around(*generation.ALONE)(settle_steps)


@FIX.after(generation.extracting_states)
def _unpin_states(result: object, /) -> None:
    unpin(result)


@FIX.after(generation.decoding)
def _settle_staged_batch(result: object, batch: types.Batch, /) -> None:
    settler_of(batch).step(batch.prompt_cache)


@FIX.after(generation.stepping, versions=upstream.ONE_STAGE)
def _settle_one_stage_batch(result: object, generator: types.BatchGenerator, /) -> None:
    batch = generator.active_batch
    if batch is not None:
        settler_of(generator).step(batch.cache, batch.tokens)


@FIX.after(generation.extracting_row)
def _copy_row_out(result: Cache, batch: types.Batch, /) -> None:
    """Start a row's copy. Without it, a stored row would hold on to the whole batch."""
    # A batch of one row is no larger than its copy, and both at once would double the peak.
    if len(batch.uids) > 1:
        mx.async_eval(arrays_in(result))
