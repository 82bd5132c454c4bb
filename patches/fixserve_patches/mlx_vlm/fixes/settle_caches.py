"""A long reply piles up pending operations until Metal runs out of buffers.

Evaluates the caches, and the tokens kept for logits processors, each 16 steps.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx.cache_arrays import settle_steps
from fixserve_patches.mlx_vlm.adapter import generation, types, upstream
from fixserve_patches.mlx_vlm.state import batch_state

FIX = ModuleFix(__name__, wraps=[generation.generating(settle_steps)])


@FIX.after(generation.advancing, versions=upstream.ONE_STAGE)
def _settle_batch(result: object, generator: types.BatchGenerator, /) -> None:
    """Evaluate a batch's caches and tokens now and then. From 0.5, a batch does so itself."""
    batch = generator.active_batch
    if batch is not None:
        state = batch_state(generator)
        tokens = [sequence.tokens for sequence in state.processed_sequences.values()]
        state.settler.step(batch.cache, tokens)
