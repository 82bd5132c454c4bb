"""A long reply piles up pending operations until Metal runs out of buffers.

Evaluates the caches, and the tokens kept for logits processors, each 16 steps.
"""

from fixserve import ModuleFix
from fixserve_patches.mlx.cache_arrays import settle_steps, settler_of
from fixserve_patches.mlx_vlm.adapter import generation, types, upstream
from fixserve_patches.mlx_vlm.fixes.sequence_settings import processors_of

FIX = ModuleFix(__name__, wraps=[generation.generating(settle_steps)])


@FIX.after(generation.advancing, versions=upstream.ONE_STAGE)
def _next(result: object, generator: types.BatchGenerator, /) -> None:
    """From 0.5, a batch sees to this itself."""
    if (batch := generator.active_batch) is not None:
        sequences = processors_of(generator).sequences.values()
        settler_of(generator).step(batch.cache, [sequence.tokens for sequence in sequences])
