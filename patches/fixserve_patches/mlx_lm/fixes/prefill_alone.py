"""Cached prompts that start together crash the batch or read tokens twice.

Reads each prompt that continues a cache without padding, then joins it to the batch. The tokens
after a thinking model's checkpoint are read once.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import Array
from fixserve_patches.mlx_lm.adapter import generation, types, upstream

FIX = ModuleFix(__name__, affects=upstream.ONE_STAGE)

_PROMPT, _CACHE, _CHECKPOINT = 1, 3, 6


@FIX.around(generation.one_stage_prefill)
def _process_prompts(proceed: Proceed[types.OneStageBatch], /, prompts: list[Any]) -> object:
    prompts = [_with_reachable_checkpoint(prompt) for prompt in prompts]
    cold = [prompt for prompt in prompts if _is_plain(prompt)]
    groups = [[prompt] for prompt in prompts if not _is_plain(prompt)] + ([cold] if cold else [])
    batch = proceed(prompts=groups[0])
    for group in groups[1:]:
        batch.extend(proceed(prompts=group))
    return batch


def _is_plain(prompt: tuple[Any, ...]) -> bool:
    return bool(prompt[_CACHE][0].empty()) and prompt[_CHECKPOINT:] in ((), (-1,))


def _with_reachable_checkpoint(prompt: tuple[Any, ...]) -> tuple[Any, ...]:
    """A checkpoint that lies inside the cached part would be saved under the wrong tokens."""
    if prompt[_CHECKPOINT:] and -prompt[_CHECKPOINT] > len(prompt[_PROMPT]):
        return (*prompt[:_CHECKPOINT], -len(prompt[_PROMPT]))
    return prompt


@FIX.before(generation.one_stage_decoding)
def _step(input_tokens: Array) -> Changes:
    # After a checkpoint the whole tail comes in, though all but its last token have been read.
    return None if input_tokens.shape[1] == 1 else {"input_tokens": input_tokens[:, -1:]}
