"""A prompt that continues a cache is read apart from its neighbours, and each token once."""

from typing import Any

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.core import Array
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter.generation import one_stage_decoding, one_stage_prefill
from fixserve_patches.mlx_lm.adapter.types import OneStageBatch
from fixserve_patches.mlx_lm.adapter.upstream import ONE_STAGE

ID = "mlx-lm.prefill-alone"

_PROMPT, _CACHE, _CHECKPOINT = 1, 3, 6


def _process_prompts(wrapped: Wrapped[OneStageBatch], _: object, /, prompts: list[Any]) -> object:
    prompts = [_with_reachable_checkpoint(prompt) for prompt in prompts]
    cold = [prompt for prompt in prompts if _is_plain(prompt)]
    groups = [[prompt] for prompt in prompts if not _is_plain(prompt)] + ([cold] if cold else [])
    batch = wrapped(groups[0])
    for group in groups[1:]:
        batch.extend(wrapped(group))
    return batch


def _is_plain(prompt: tuple[Any, ...]) -> bool:
    return bool(prompt[_CACHE][0].empty()) and prompt[_CHECKPOINT:] in ((), (-1,))


def _with_reachable_checkpoint(prompt: tuple[Any, ...]) -> tuple[Any, ...]:
    """A checkpoint that lies inside the cached part would be saved under the wrong tokens."""
    if prompt[_CHECKPOINT:] and -prompt[_CHECKPOINT] > len(prompt[_PROMPT]):
        return (*prompt[:_CHECKPOINT], -len(prompt[_PROMPT]))
    return prompt


def _step(
    wrapped: Wrapped[object], _: object, /, input_tokens: Array, *args: object, **kw: object
) -> object:
    # After a checkpoint the whole tail comes in, though all but its last token have been read.
    tail = input_tokens if input_tokens.shape[1] == 1 else input_tokens[:, -1:]
    return wrapped(tail, *args, **kw)


FIX = Fix(
    id=ID,
    symptom="Cached prompts that start together crash the batch or read tokens twice.",
    remedy=(
        "Reads each prompt that continues a cache without padding, then joins it to the batch. "
        "The tokens after a thinking model's checkpoint are read once."
    ),
    affects=ONE_STAGE,
    wraps=(one_stage_prefill(_process_prompts), one_stage_decoding(_step)),
)
