"""Padding is read as text, and rows get each other's embeddings.

Has batch_generate pad on the left and mask that, keeps prompts in the order of their embeddings,
and lets a prompt that was prefilled alone join a batch.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Proceed, Scoped, temporarily
from fixserve_patches.mlx.adapter.core import Array, as_list, mx
from fixserve_patches.mlx_vlm.adapter import generation, upstream
from fixserve_patches.mlx_vlm.adapter.types import BatchGenerator, OneStageBatch

FIX = ModuleFix(__name__, affects="<0.7", links=(upstream.REPORT,))

# How many padding tokens the tokenizer put before each prompt of a `batch_generate`.
_padding = Scoped[list[int]]()


@FIX.around(generation.generating_batch)
def _generate_batch(proceed: Proceed[object], /, processor: object) -> object:
    tokenizer = getattr(processor, "tokenizer", processor)
    with temporarily(tokenizer, "padding_side", "left"), _padding.set([]):
        return proceed()


@FIX.after(generation.preparing_inputs, versions=upstream.ONE_STAGE)
def _prepare_inputs(result: dict[str, Array], /) -> None:
    mask = result.get("attention_mask")
    if (padding := _padding.get()) is not None and mask is not None and mask.ndim == 2:
        padding[:] = as_list(mx.argmax(mask, axis=1))


@FIX.before(generation.one_stage_caching)
def _make_cache(left_padding: list[int]) -> Changes:
    padding = _padding.get() or [0] * len(left_padding)
    return {"left_padding": [sum(pair) for pair in zip(left_padding, padding, strict=True)]}


@FIX.after(generation.inserting, versions=upstream.ONE_STAGE)
def _insert(result: object, generator: BatchGenerator, /) -> None:
    """Upstream sorts the prompts by length, and not the embeddings that come with `next`."""
    generator.unprocessed_prompts.sort(key=lambda prompt: prompt[0])


@FIX.before(generation.one_stage_prefill)
def _prefill(generator: BatchGenerator, /, prompts: list[Any], **inputs: Any) -> Changes:
    """Upstream gives each prefill the first rows of those arrays, whichever prompts it is for."""
    if (embeddings := inputs.get("inputs_embeds")) is None:
        return None
    given, uids = vars(generator).get("fixserve_rows", (None, []))
    if given != id(embeddings) or prompts[0][0] not in uids:
        uids = [prompt[0] for prompt in generator.unprocessed_prompts][: len(embeddings)]
        vars(generator)["fixserve_rows"] = (id(embeddings), uids)
    first, width = uids.index(prompts[0][0]), max(len(prompt[1]) for prompt in prompts)
    if first + len(prompts) > len(embeddings):
        raise ValueError("inputs_embeds needs a row for each waiting prompt, in their order.")
    rows, shape = slice(first, first + len(prompts)), embeddings.shape[:2]
    return {
        name: value[rows, -width:] if value.shape[:2] == shape else value[rows]
        for name, value in inputs.items()
        if isinstance(value, mx.array) and value.shape[:1] == shape[:1]
    }


@FIX.before(upstream.OLD_GENERATE.function("Batch.extend"))
def _extend(batch: OneStageBatch, /, other: OneStageBatch) -> None:
    """A prompt that was prefilled alone has a cache that cannot be joined."""
    for side in (batch, other):
        side.cache = [c if hasattr(c, "extend") else type(c).merge([c]) for c in side.cache]
