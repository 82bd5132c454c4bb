"""Token ids of any integer type work, and corrupt ones go nowhere."""

import threading
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_shared.token_ids import Fence, as_ids, plain_ints
from fixserve_patches.mlx_vlm.upstream import (
    GENERATE,
    GROUPED,
    OLD_GENERATE,
    ONE_STAGE,
    STAGED,
    Wrapped,
    generated_in,
    mx,
    on_batch_steps,
    on_generate,
)

ID = "mlx-vlm.token-int32"


class _Latest(threading.local):
    vocabulary_size = 0


_fence = Fence(ID, "a token id outside the vocabulary, or scores that are not numbers")
_latest = _Latest()


def _fenced(sampled: Any, scores: Any) -> Any:
    """A token whose own score is no number is made an id outside the vocabulary, and caught so."""
    _latest.vocabulary_size = size = scores.shape[-1]
    ids = as_ids(sampled, scores).astype(mx.int64)
    inside = mx.clip(ids, 0, size - 1).reshape(*scores.shape[:-1], 1)
    own = mx.take_along_axis(scores, inside, axis=-1).reshape(ids.shape)
    return _fence.clamp(mx.where(mx.isnan(own), -1, ids), size)


def _sample(wrapped: Wrapped, _: None, /, sampler: Any, logprobs: Any, **kwargs: Any) -> Any:
    return _fenced(wrapped(sampler, logprobs, **kwargs), logprobs)


def _sample_batch(wrapped: Wrapped, _: None, /, logits: Any, *args: Any, **kwargs: Any) -> Any:
    tokens, logprobs = wrapped(logits, *args, **kwargs)
    return (_fenced(tokens, logits) if logprobs is None else tokens), logprobs


def _one_stage_step(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    sampled, logprobs = wrapped(*args, **kwargs)
    return _fenced(sampled, logprobs), logprobs


def _fencing(sampler: Wrapped) -> Wrapped:
    return lambda logprobs: _fenced(sampler(logprobs), logprobs)


def _make_sampler(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    return _fencing(wrapped(*args, **kwargs))


def _own_sampler(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("sampler") is not None:
        kwargs["sampler"] = _fencing(kwargs["sampler"])
    return wrapped(*args, **kwargs)


def _generate_step(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with closing(wrapped(*args, **kwargs)) as steps:
        for step in steps:
            _fence.check(step[0], _latest.vocabulary_size)
            yield step


def _insert(wrapped: Wrapped, _: Any, /, prompts: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapped([plain_ints(prompt, ID) for prompt in prompts], *args, **kwargs)


def _step(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    step = wrapped(*args, **kwargs)
    for response in generated_in(step):
        _fence.check(response.token, _latest.vocabulary_size, response.uid)
    return step


FIX = Fix(
    id=ID,
    symptom="A corrupt token id or NaN logits crash the server or come out as text.",
    remedy=(
        "Accepts token ids of any integer type. Clamps sampled ids on the device, and raises "
        "before a bad one or one from NaN is delivered."
    ),
    wraps=(
        *on_generate("BatchGenerator.insert", _insert, "prompts"),
        *on_generate("generate_step", _generate_step),
        *on_batch_steps(_step),
        Wrap(
            f"{GENERATE}:_sample_with_positions",
            _sample,
            parameters=("sampler", "logprobs"),
            versions=STAGED,
        ),
        Wrap(
            f"{GENERATE}:_sample_batch_tokens",
            _sample_batch,
            parameters=("logits",),
            versions=GROUPED,
        ),
        Wrap(f"{OLD_GENERATE}:BatchGenerator._step", _one_stage_step, versions=ONE_STAGE),
        Wrap(f"{OLD_GENERATE}:make_sampler", _make_sampler, versions=ONE_STAGE),
        Wrap(
            f"{OLD_GENERATE}:generate_step",
            _own_sampler,
            parameters=("sampler",),
            versions=ONE_STAGE,
        ),
    ),
)
