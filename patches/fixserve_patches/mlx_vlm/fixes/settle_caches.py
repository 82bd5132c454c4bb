"""No lazy graph grows with the reply. From 0.5, a batch sees to that itself."""

from fixserve import Fix
from fixserve_patches.features.mlx.cache_arrays import settle_steps, settler_of
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_vlm.adapter.generation import advancing, generating
from fixserve_patches.mlx_vlm.adapter.types import BatchGenerator
from fixserve_patches.mlx_vlm.adapter.upstream import ONE_STAGE
from fixserve_patches.mlx_vlm.fixes.sequence_settings import processors_of

ID = "mlx-vlm.settle-caches"


def _next(wrapped: Wrapped[object], generator: BatchGenerator, /, **kwargs: object) -> object:
    responses = wrapped(**kwargs)
    if (batch := generator.active_batch) is not None:
        sequences = processors_of(generator).sequences.values()
        settler_of(generator).step(batch.cache, [sequence.tokens for sequence in sequences])
    return responses


FIX = Fix(
    id=ID,
    symptom="A long reply piles up pending operations until Metal runs out of buffers.",
    remedy="Evaluates the caches, and the tokens kept for logits processors, each 16 steps.",
    wraps=(generating(settle_steps), advancing(_next, ONE_STAGE)),
)
