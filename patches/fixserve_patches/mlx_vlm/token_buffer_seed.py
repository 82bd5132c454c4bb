"""Logits processors see the whole prompt, however much of it was cached or prefilled in steps."""

from collections.abc import Iterator
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from typing import Any

import wrapt

from fixserve import Fix, Wrap
from fixserve_patches.mlx_shared.processors import Seed
from fixserve_patches.mlx_vlm.upstream import GENERATE, STAGED, Wrapped, on_generate

ID = "mlx-vlm.token-buffer-seed"

_DISPATCH = "mlx_vlm.generate.dispatch"


@dataclass
class _Start:
    """Known while a generator works towards its first token. `prompt` is the whole one."""

    prompt: Any = None
    seed: Seed | None = None


_start: ContextVar[_Start | None] = ContextVar("start", default=None)


def _starting(steps: Any, start: _Start) -> Iterator[Any]:
    with closing(steps):
        reset = _start.set(start)
        try:
            first = list(islice(steps, 1))
        finally:
            _start.reset(reset)
        yield from first
        yield from steps


def _stream_generate(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    return _starting(wrapped(*args, **kwargs), _Start(kwargs.get("input_ids")))


def _prepare_inputs(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    inputs = wrapped(*args, **kwargs)
    if (start := _start.get()) and start.prompt is None:
        start.prompt = inputs.get("input_ids")
    return inputs


def _generate_step(wrapped: Wrapped, _: None, /, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
    outer = _start.get()
    whole = input_ids if outer is None or outer.prompt is None else outer.prompt
    start = _Start(whole, Seed(whole.flatten().tolist(), ID))
    if kwargs.get("logits_processors"):
        kwargs["logits_processors"] = _seeded(kwargs["logits_processors"], start.seed)
    return _starting(wrapped(input_ids, *args, **kwargs), start)


def _make_processors(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    start = _start.get()
    return _seeded(wrapped(*args, **kwargs), start.seed if start else None)


def _seeded(processors: Any, seed: Seed | None) -> Any:
    if seed is None or not processors:
        return processors
    return [wrapt.FunctionWrapper(processor, seed.call) for processor in processors]


def _prompt_batch(wrapped: Wrapped, batch: Any, /, *args: Any, **kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    for row, cached in enumerate(batch._apc_meta or ()):
        if cached and cached.get("prefix_len") and batch._token_context:
            batch._token_context[row] = list(cached["full_input_ids"])


FIX = Fix(
    id=ID,
    symptom="Penalties forget the tokens that were cached or prefilled in steps.",
    remedy="Shows logits processors the whole prompt, alone and in a batch.",
    wraps=(
        *on_generate("generate_step", _generate_step, "input_ids", "logits_processors"),
        *on_generate("make_logits_processors", _make_processors),
        Wrap(f"{_DISPATCH}:stream_generate", _stream_generate, versions=STAGED),
        Wrap("mlx_vlm.utils:prepare_inputs", _prepare_inputs, versions=STAGED),
        Wrap(f"{GENERATE}:PromptProcessingBatch.__init__", _prompt_batch, versions=STAGED),
    ),
)
