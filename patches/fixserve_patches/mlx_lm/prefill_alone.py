"""A prompt that continues a cache is read apart from its neighbours, and each token once."""

from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm.upstream import GENERATE, ONE_STAGE, Wrapped

ID = "mlx-lm.prefill-alone"

_PROMPT, _CACHE, _CHECKPOINT = 1, 3, 6


def _process_prompts(wrapped: Wrapped, _: Any, /, prompts: list[Any]) -> Any:
    prompts = [_with_reachable_checkpoint(prompt) for prompt in prompts]
    cold = [prompt for prompt in prompts if _is_plain(prompt)]
    groups = [[prompt] for prompt in prompts if not _is_plain(prompt)] + ([cold] if cold else [])
    batch = wrapped(groups[0])
    for group in groups[1:]:
        batch.extend(wrapped(group))
    return batch


def _is_plain(prompt: Any) -> bool:
    return bool(prompt[_CACHE][0].empty()) and prompt[_CHECKPOINT:] in ((), (-1,))


def _with_reachable_checkpoint(prompt: Any) -> Any:
    """A checkpoint that lies inside the cached part would be saved under the wrong tokens."""
    if prompt[_CHECKPOINT:] and -prompt[_CHECKPOINT] > len(prompt[_PROMPT]):
        return (*prompt[:_CHECKPOINT], -len(prompt[_PROMPT]))
    return prompt


def _step(wrapped: Wrapped, _: Any, /, input_tokens: Any, *args: Any, **kwargs: Any) -> Any:
    # After a checkpoint the whole tail comes in, though all but its last token have been read.
    tail = input_tokens if input_tokens.shape[1] == 1 else input_tokens[:, -1:]
    return wrapped(tail, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="Cached prompts that start together crash the batch or read tokens twice.",
    remedy=(
        "Reads each prompt that continues a cache without padding, then joins it to the batch. "
        "The tokens after a thinking model's checkpoint are read once."
    ),
    affects=ONE_STAGE,
    wraps=(
        Wrap(
            f"{GENERATE}:BatchGenerator._process_prompts", _process_prompts, parameters=("prompts",)
        ),
        Wrap(f"{GENERATE}:BatchGenerator._step", _step, parameters=("input_tokens",)),
    ),
)
