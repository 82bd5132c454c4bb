"""Prompts of unequal length are padded so that no row's answer changes."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from fixserve import Fix
from fixserve_patches.mlx_vlm.upstream import (
    OLD_GENERATE,
    REPORT,
    Wrapped,
    before_stages,
    mx,
    on_generate,
)

ID = "mlx-vlm.batch-padding"


@dataclass
class _Padding:
    """How many padding tokens the tokenizer put before each prompt of a `batch_generate`."""

    counts: list[int] | None = None


_padding: ContextVar[_Padding | None] = ContextVar("padding", default=None)


def _generate_batch(
    wrapped: Wrapped, _: None, /, model: Any, processor: Any, *args: Any, **kw: Any
) -> Any:
    tokenizer = getattr(processor, "tokenizer", processor)
    side, tokenizer.padding_side = tokenizer.padding_side, "left"
    reset = _padding.set(_Padding())
    try:
        return wrapped(model, processor, *args, **kw)
    finally:
        _padding.reset(reset)
        tokenizer.padding_side = side


def _prepare_inputs(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    inputs = wrapped(*args, **kwargs)
    mask = inputs.get("attention_mask")
    if (padding := _padding.get()) and mask is not None and mask.ndim == 2:
        padding.counts = mx.argmax(mask, axis=1).tolist()
    return inputs


def _make_cache(wrapped: Wrapped, _: None, /, model: Any, left_padding: list[int]) -> Any:
    if (padding := _padding.get()) and padding.counts:
        left_padding = [sum(pair) for pair in zip(left_padding, padding.counts, strict=True)]
    return wrapped(model, left_padding)


def _insert(wrapped: Wrapped, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Upstream sorts the prompts by length, and not the embeddings that come with `next`."""
    uids = wrapped(*args, **kwargs)
    generator.unprocessed_prompts.sort(key=lambda prompt: prompt[0])
    return uids


def _prefill(wrapped: Wrapped, generator: Any, /, prompts: Any, **kwargs: Any) -> Any:
    """Upstream gives each prefill the first rows of those arrays, whichever prompts it is for."""
    if (embeddings := kwargs.get("inputs_embeds")) is None:
        return wrapped(prompts, **kwargs)
    given, uids = vars(generator).get("fixserve_rows", (None, []))
    if given != id(embeddings) or prompts[0][0] not in uids:
        uids = [prompt[0] for prompt in generator.unprocessed_prompts][: len(embeddings)]
        generator.fixserve_rows = (id(embeddings), uids)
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


def _extend(wrapped: Wrapped, batch: Any, /, other: Any) -> None:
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
        *on_generate("_generate_batch", _generate_batch, "model", "processor"),
        before_stages(f"{OLD_GENERATE}:prepare_inputs", _prepare_inputs),
        before_stages(f"{OLD_GENERATE}:_make_cache", _make_cache, "model", "left_padding"),
        before_stages(f"{OLD_GENERATE}:BatchGenerator.insert", _insert),
        before_stages(f"{OLD_GENERATE}:BatchGenerator._process_prompts", _prefill, "prompts"),
        before_stages(f"{OLD_GENERATE}:Batch.extend", _extend, "other"),
    ),
)
