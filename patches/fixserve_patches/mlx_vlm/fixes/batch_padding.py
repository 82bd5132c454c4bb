"""Padding is read as text, and rows get each other's embeddings.

Has batch_generate pad on the left and mask that, keeps prompts in the order of their embeddings,
and lets a prompt that was prefilled alone join a batch.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Proceed, Scoped, temporarily
from fixserve_patches.mlx.adapter.core import Array, as_list, mx
from fixserve_patches.mlx_vlm.adapter import generation, upstream
from fixserve_patches.mlx_vlm.adapter.types import BatchGenerator, OneStageBatch
from fixserve_patches.mlx_vlm.state import batch_state

FIX = ModuleFix(__name__, affects="<0.7", links=(upstream.REPORT,))

# The places in the tuple of a waiting prompt.
_UID = 0
_TOKENS = 1
# How many padding tokens the tokenizer put before each prompt of a `batch_generate`.
_padding = Scoped[list[int]]()


@FIX.around(generation.generating_batch)
def _pad_on_the_left(proceed: Proceed[object], /, processor: object) -> object:
    with temporarily(upstream.tokenizer_of(processor), "padding_side", "left"), _padding.set([]):
        return proceed()


@FIX.after(generation.preparing_inputs, versions=upstream.ONE_STAGE)
def _note_padding(result: dict[str, Array], /) -> None:
    padding = _padding.get()
    mask = result.get("attention_mask")
    if padding is not None and mask is not None and mask.ndim == 2:
        padding[:] = as_list(mx.argmax(mask, axis=1))


@FIX.before(generation.one_stage_caching)
def _mask_padding(left_padding: list[int]) -> Changes:
    """Have the cache mask the tokenizer's padding as well as the batch's."""
    padding = _padding.get() or [0] * len(left_padding)
    return {"left_padding": [sum(pair) for pair in zip(left_padding, padding, strict=True)]}


@FIX.after(generation.inserting, versions=upstream.ONE_STAGE)
def _keep_order(result: object, generator: BatchGenerator, /) -> None:
    """Sort the prompts by uid again. Upstream sorts them by length, but not their embeddings."""
    generator.unprocessed_prompts.sort(key=lambda prompt: prompt[_UID])


@FIX.before(generation.one_stage_prefill)
def _take_own_rows(generator: BatchGenerator, /, prompts: list[Any], **inputs: Any) -> Changes:
    """Give a prefill its prompts' rows of each input. Upstream always gives it the first rows."""
    embeddings = inputs.get("inputs_embeds")
    if embeddings is None:
        return None
    first = _row_of(prompts[0][_UID], generator, embeddings)
    if first + len(prompts) > len(embeddings):
        raise ValueError("inputs_embeds needs a row for each waiting prompt, in their order.")
    rows = slice(first, first + len(prompts))
    width = max(len(prompt[_TOKENS]) for prompt in prompts)
    changes = {}
    for name, value in inputs.items():
        if not isinstance(value, mx.array):
            continue
        if value.shape[:2] == embeddings.shape[:2]:  # it has an entry for each token
            changes[name] = value[rows, -width:]
        elif value.shape[:1] == embeddings.shape[:1]:
            changes[name] = value[rows]
    return changes


def _row_of(uid: int, generator: BatchGenerator, embeddings: Array) -> int:
    """Return a prompt's row of the embeddings, which are for those that waited when they came."""
    state = batch_state(generator)
    if state.embeddings_id != id(embeddings) or uid not in state.embedded_uids:
        waiting = [prompt[_UID] for prompt in generator.unprocessed_prompts]
        state.embeddings_id = id(embeddings)
        state.embedded_uids = waiting[: len(embeddings)]
    return state.embedded_uids.index(uid)


@FIX.before(upstream.OLD_GENERATE.function("Batch.extend"))
def _make_joinable(batch: OneStageBatch, /, other: OneStageBatch) -> None:
    """Turn the cache of a prompt that was prefilled alone into a batch's, which can be joined."""
    for side in (batch, other):
        side.cache = [
            layer if hasattr(layer, "extend") else type(layer).merge([layer])
            for layer in side.cache
        ]
