"""Logits processors see the whole prompt, however much of it was cached or prefilled in steps."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import wrapt

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.core import Array, Processor, as_list
from fixserve_patches.features.mlx.processors import Seed
from fixserve_patches.features.upstream import Namespace, Scoped, Wrapped
from fixserve_patches.mlx_vlm.adapter import generation
from fixserve_patches.mlx_vlm.adapter.types import Batch
from fixserve_patches.mlx_vlm.adapter.upstream import STAGED

ID = "mlx-vlm.token-buffer-seed"

_DISPATCH = Namespace("mlx_vlm.generate.dispatch", STAGED)


@dataclass
class _Start:
    """Known while a generator works towards its first token. `prompt` is the whole one."""

    prompt: Array | None = None
    seed: Seed | None = None


_start = Scoped[_Start]()


def _starting(steps: Any, start: _Start) -> Iterator[Any]:
    with closing(steps):
        with _start.set(start):
            first = list(islice(steps, 1))
        yield from first
        yield from steps


def _stream_generate(wrapped: Wrapped[object], _: None, /, *args: object, **kwargs: Any) -> object:
    return _starting(wrapped(*args, **kwargs), _Start(kwargs.get("input_ids")))


def _prepare_inputs(wrapped: Wrapped[Any], _: None, /, *args: object, **kwargs: object) -> object:
    inputs = wrapped(*args, **kwargs)
    if (start := _start.get()) and start.prompt is None:
        start.prompt = inputs.get("input_ids")
    return inputs


def _generate_step(
    wrapped: Wrapped[object], _: None, /, input_ids: Array, *args: object, **kwargs: Any
) -> object:
    outer = _start.get()
    whole = input_ids if outer is None or outer.prompt is None else outer.prompt
    start = _Start(whole, Seed(as_list(whole.flatten()), ID))
    if kwargs.get("logits_processors"):
        kwargs["logits_processors"] = _seeded(kwargs["logits_processors"], start.seed)
    return _starting(wrapped(input_ids, *args, **kwargs), start)


def _make_processors(wrapped: Wrapped[Any], _: None, /, *args: object, **kwargs: object) -> object:
    start = _start.get()
    return _seeded(wrapped(*args, **kwargs), start.seed if start else None)


def _seeded(processors: list[Processor], seed: Seed | None) -> list[Processor]:
    if seed is None or not processors:
        return processors
    return [wrapt.FunctionWrapper(processor, seed.call) for processor in processors]


def _prompt_batch(
    wrapped: Wrapped[object], batch: Batch, /, *args: object, **kwargs: object
) -> None:
    wrapped(*args, **kwargs)
    generation.show_whole_prompts(batch)


FIX = Fix(
    id=ID,
    symptom="Penalties forget the tokens that were cached or prefilled in steps.",
    remedy="Shows logits processors the whole prompt, alone and in a batch.",
    seams=generation.CONTEXTS,
    wraps=(
        generation.generating(_generate_step),
        generation.making_processors(_make_processors),
        generation.preparing_inputs(_prepare_inputs, STAGED),
        _DISPATCH.wrap("stream_generate", _stream_generate),
        generation.PROMPT_BATCH.wrap("__init__", _prompt_batch),
    ),
)
