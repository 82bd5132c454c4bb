"""Penalties forget the tokens that were cached or prefilled in steps.

Shows logits processors the whole prompt, alone and in a batch.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from fixserve import ModuleFix, Namespace, Proceed, Scoped
from fixserve_patches.mlx.adapter.core import Array, Processors, as_list
from fixserve_patches.mlx.processors import Seed
from fixserve_patches.mlx_vlm.adapter import generation, types, upstream

FIX = ModuleFix(__name__, seams=generation.CONTEXTS)

_DISPATCH = Namespace("mlx_vlm.generate.dispatch", upstream.STAGED)


@dataclass
class _Start:
    """Holds what is known while a generator works towards its first token.

    `prompt` is the whole one.
    """

    prompt: Array | None = None
    seed: Seed | None = None


_start = Scoped[_Start]()


@FIX.after(generation.PROMPT_BATCH.function("__init__"))
def _seed_batch(result: None, batch: types.Batch, /) -> None:
    generation.show_whole_prompts(batch)


def _starting(steps: Any, start: _Start) -> Iterator[Any]:
    """Yield a generator's steps, with `start` in scope until it has made the first."""
    with closing(steps):
        with _start.set(start):
            first = list(islice(steps, 1))
        yield from first
        yield from steps


@FIX.after(_DISPATCH.function("stream_generate", "*"))
def _note_given_prompt(result: object, /, input_ids: Array | None = None) -> object:
    return _starting(result, _Start(input_ids))


@FIX.after(generation.preparing_inputs, versions=upstream.STAGED)
def _note_prepared_prompt(result: dict[str, Array], /) -> None:
    start = _start.get()
    if start and start.prompt is None:
        start.prompt = result.get("input_ids")


@FIX.around(generation.generating)
def _seed_given_processors(
    proceed: Proceed[object], /, input_ids: Array, logits_processors: Processors = None
) -> object:
    outer = _start.get()
    whole = input_ids if outer is None or outer.prompt is None else outer.prompt
    seed = Seed(as_list(whole.flatten()), FIX.id)
    steps = proceed(logits_processors=seed.applied_to(logits_processors))
    return _starting(steps, _Start(whole, seed))


@FIX.after(generation.making_processors)
def _seed_made_processors(result: Processors, /) -> Processors:
    start = _start.get()
    return start.seed.applied_to(result) if start and start.seed else None
