"""Requests that start together each read their long common prefix.

The later one waits until the first has read it, and goes on from the prompt cache.
"""

from typing import Any

from fixserve import ModuleFix, attached
from fixserve_patches.mlx_vlm.adapter import prompt_queue, upstream
from fixserve_patches.mlx_vlm.adapter.prompt_queue import Prompt
from fixserve_patches.shared.checkpoints.tokens import common_length, pack

FIX = ModuleFix(__name__, serving=True, affects=upstream.WITH_ADMISSION, seams=prompt_queue.SEAMS)

# A shorter prefix is read sooner than it is copied.
_WORTH_SHARING = 256
_Admitted = tuple[list[Any], list[Any] | None]


def _shared_length(first: Prompt | None, second: Prompt | None) -> int:
    if first is None or second is None or first.extra_hash != second.extra_hash:
        return 0
    # The last token of a prompt is always read, for its logits.
    return common_length(pack(first.tokens[:-1]), pack(second.tokens[:-1]))


@FIX.after(prompt_queue.admitting)
def _hold_back(result: _Admitted, generator: Any, /) -> _Admitted | None:
    """Leave a prompt in the queue if an earlier one of its batch is about to read its prefix."""
    sequences, hits = result
    if hits is None or len(sequences) < 2 or upstream.has_ranks():
        return None
    kept_sequences = []
    kept_hits = []
    kept_prompts: list[Prompt | None] = []
    has_waited: set[int] = attached(generator, "has_waited", set)
    has_waited.intersection_update(prompt_queue.waiting(generator))
    for sequence, hit in zip(sequences, hits, strict=True):
        prompt = prompt_queue.prompt_of(generator, sequence)
        shared = max((_shared_length(prompt, other) for other in kept_prompts), default=0)
        cached = hit["prefix_len"] if hit else 0
        # If the cache has had no room for a prefix, to wait for it again would gain nothing.
        if shared - cached >= _WORTH_SHARING and sequence[0] not in has_waited:
            has_waited.add(sequence[0])
            prompt_queue.release(generator, hit)
            FIX.record("repaired", f"had a request wait for {shared} tokens that another reads")
        else:
            kept_sequences.append(sequence)
            kept_hits.append(hit)
            kept_prompts.append(prompt)
    return kept_sequences, kept_hits


@FIX.before(prompt_queue.advancing)
def _plan_checkpoints(generator: Any, /) -> None:
    """Have a state that cannot be trimmed stored where a waiting prompt parts from its own."""
    batch = prompt_queue.prompt_batch_of(generator)
    waiting = prompt_queue.waiting(generator)
    compared: set[int] = attached(batch, "compared", set)
    if waiting.keys() <= compared or upstream.has_ranks():
        return
    compared.update(waiting)
    prompts = [prompt_queue.prompt_of(generator, sequence) for sequence in waiting.values()]
    for row in prompt_queue.rows_of(batch):
        forks = (_shared_length(row.prompt, prompt) for prompt in prompts)
        useful = [fork for fork in forks if fork > row.read and fork - row.cached >= _WORTH_SHARING]
        if useful and prompt_queue.add_checkpoint(batch, row, min(useful)):
            FIX.record("repaired", f"planned a checkpoint for {min(useful)} shared tokens")
