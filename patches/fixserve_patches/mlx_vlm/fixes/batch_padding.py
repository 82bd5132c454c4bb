"""Prompts of unequal length are padded so that no row's answer changes."""

from collections.abc import Callable
from typing import Any

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.core import as_list, mx
from fixserve_patches.features.upstream import Scoped, Wrapped
from fixserve_patches.mlx_vlm.adapter import generation
from fixserve_patches.mlx_vlm.adapter.types import BatchGenerator, OneStageBatch
from fixserve_patches.mlx_vlm.adapter.upstream import OLD_GENERATE, ONE_STAGE, REPORT

ID = "mlx-vlm.batch-padding"

# How many padding tokens the tokenizer put before each prompt of a `batch_generate`.
_padding = Scoped[list[int]]()


def _generate_batch(
    wrapped: Wrapped[object], _: None, /, model: object, processor: Any, *args: object, **kw: object
) -> object:
    tokenizer = getattr(processor, "tokenizer", processor)
    side, tokenizer.padding_side = tokenizer.padding_side, "left"
    try:
        with _padding.set([]):
            return wrapped(model, processor, *args, **kw)
    finally:
        tokenizer.padding_side = side


def _prepare_inputs(wrapped: Wrapped[Any], _: None, /, *args: object, **kwargs: object) -> object:
    inputs = wrapped(*args, **kwargs)
    mask = inputs.get("attention_mask")
    if (padding := _padding.get()) is not None and mask is not None and mask.ndim == 2:
        padding[:] = as_list(mx.argmax(mask, axis=1))
    return inputs


def _make_cache(
    wrapped: Wrapped[object], _: None, /, model: object, left_padding: list[int]
) -> object:
    if padding := _padding.get():
        left_padding = [sum(pair) for pair in zip(left_padding, padding, strict=True)]
    return wrapped(model, left_padding)


def _insert(
    wrapped: Wrapped[object], generator: BatchGenerator, /, *args: object, **kwargs: object
) -> object:
    """Upstream sorts the prompts by length, and not the embeddings that come with `next`."""
    uids = wrapped(*args, **kwargs)
    generator.unprocessed_prompts.sort(key=lambda prompt: prompt[0])
    return uids


def _prefill(
    wrapped: Wrapped[object],
    generator: BatchGenerator,
    /,
    prompts: list[tuple[Any, ...]],
    **kwargs: Any,
) -> object:
    """Upstream gives each prefill the first rows of those arrays, whichever prompts it is for."""
    if (embeddings := kwargs.get("inputs_embeds")) is None:
        return wrapped(prompts, **kwargs)
    given, uids = vars(generator).get("fixserve_rows", (None, []))
    if given != id(embeddings) or prompts[0][0] not in uids:
        uids = [prompt[0] for prompt in generator.unprocessed_prompts][: len(embeddings)]
        vars(generator)["fixserve_rows"] = (id(embeddings), uids)
    first, width = uids.index(prompts[0][0]), max(len(prompt[1]) for prompt in prompts)
    if first + len(prompts) > len(embeddings):
        raise ValueError("inputs_embeds needs a row for each waiting prompt, in their order.")
    own = _rows_of(slice(first, first + len(prompts)), width, embeddings.shape[:2])
    return wrapped(prompts, **{name: own(value) for name, value in kwargs.items()})


def _rows_of(rows: slice, width: int, shape: tuple[int, int]) -> Callable[[Any], Any]:
    def own(value: Any) -> Any:
        if not isinstance(value, mx.array) or value.shape[:1] != shape[:1]:
            return value
        return value[rows, -width:] if value.shape[:2] == shape else value[rows]

    return own


def _extend(wrapped: Wrapped[object], batch: OneStageBatch, /, other: OneStageBatch) -> None:
    """A prompt that was prefilled alone has a cache that cannot be joined."""
    for side in (batch, other):
        side.cache = [c if hasattr(c, "extend") else type(c).merge([c]) for c in side.cache]
    wrapped(other)


FIX = Fix(
    id=ID,
    symptom="Padding is read as text, and rows get each other's embeddings.",
    remedy=(
        "Has batch_generate pad on the left and mask that, keeps prompts in the order of their "
        "embeddings, and lets a prompt that was prefilled alone join a batch."
    ),
    affects="<0.7",
    links=(REPORT,),
    wraps=(
        generation.generating_batch(_generate_batch),
        generation.preparing_inputs(_prepare_inputs, ONE_STAGE),
        generation.one_stage_caching(_make_cache),
        generation.inserting(_insert, ONE_STAGE),
        generation.one_stage_prefill(_prefill),
        OLD_GENERATE.wrap("Batch.extend", _extend, "other"),
    ),
)
