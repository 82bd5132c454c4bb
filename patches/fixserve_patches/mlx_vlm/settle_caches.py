"""No lazy graph grows with the reply. From 0.5, a batch sees to that itself."""

from typing import Any

from fixserve import Fix
from fixserve_patches.mlx_shared.cache_arrays import settle_steps, settler_of
from fixserve_patches.mlx_vlm.upstream import OLD_GENERATE, Wrapped, before_stages, on_generate

ID = "mlx-vlm.settle-caches"


def _next(wrapped: Wrapped, generator: Any, /, **kwargs: Any) -> Any:
    responses = wrapped(**kwargs)
    if (batch := generator.active_batch) is not None:
        sequences = vars(generator).get("fixserve_sequences", {}).values()
        settler_of(generator).step(batch.cache, [sequence.tokens for sequence in sequences])
    return responses


FIX = Fix(
    id=ID,
    symptom="A long reply piles up pending operations until Metal runs out of buffers.",
    remedy="Evaluates the caches, and the tokens kept for logits processors, each 16 steps.",
    wraps=(
        *on_generate("generate_step", settle_steps),
        before_stages(f"{OLD_GENERATE}:BatchGenerator.next", _next),
    ),
)
