"""Cached prompts that start together crash the batch or read tokens twice.

Reads each prompt that continues a cache without padding, then joins it to the batch. The tokens
after a thinking model's checkpoint are read once.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import Array
from fixserve_patches.mlx_lm.adapter import generation, types, upstream

FIX = ModuleFix(__name__, affects=upstream.ONE_STAGE)

# These are places in the tuple of a waiting prompt. The oldest release has no checkpoint there.
_PROMPT = 1
_CACHE = 3
_CHECKPOINT = 6
# A checkpoint counts from the end of its prompt, and this one asks for no extra stop.
_USUAL_CHECKPOINT = -1


@FIX.around(generation.one_stage_prefill)
def _read_separately(proceed: Proceed[types.OneStageBatch], /, prompts: list[Any]) -> object:
    prompts = [_with_reachable_checkpoint(prompt) for prompt in prompts]
    groups = [[prompt] for prompt in prompts if not _may_be_padded(prompt)]
    together = [prompt for prompt in prompts if _may_be_padded(prompt)]
    if together:
        groups.append(together)
    batch = proceed(prompts=groups[0])
    for group in groups[1:]:
        batch.extend(proceed(prompts=group))
    return batch


def _checkpoint_of(prompt: tuple[Any, ...]) -> int | None:
    return prompt[_CHECKPOINT] if len(prompt) > _CHECKPOINT else None


def _may_be_padded(prompt: tuple[Any, ...]) -> bool:
    """Return whether a prompt starts from an empty cache, and has no checkpoint of its own."""
    is_cold = bool(prompt[_CACHE][0].empty())
    return is_cold and _checkpoint_of(prompt) in (None, _USUAL_CHECKPOINT)


def _with_reachable_checkpoint(prompt: tuple[Any, ...]) -> tuple[Any, ...]:
    """Move a checkpoint out of the cached part, where it would be saved under the wrong tokens."""
    checkpoint = _checkpoint_of(prompt)
    earliest = -len(prompt[_PROMPT])
    if checkpoint is not None and checkpoint < earliest:
        return (*prompt[:_CHECKPOINT], earliest)
    return prompt


@FIX.before(generation.one_stage_decoding)
def _read_only_the_last_token(input_tokens: Array) -> Changes:
    # After a checkpoint the whole tail comes in, though all but its last token have been read.
    return None if input_tokens.shape[1] == 1 else {"input_tokens": input_tokens[:, -1:]}
