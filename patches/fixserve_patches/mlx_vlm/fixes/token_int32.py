"""Token ids of any integer type work, and corrupt ones go nowhere."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.core import Array, BatchStep, Sampler, generated_in, mx
from fixserve_patches.features.mlx.token_ids import TokenIdGuard, as_ids, plain_ints
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_vlm.adapter import generation
from fixserve_patches.mlx_vlm.adapter.upstream import OLD_GENERATE, ONE_STAGE

ID = "mlx-vlm.token-int32"

_guard = TokenIdGuard(ID, "a token id outside the vocabulary, or scores that are not numbers")


def _guarded(sampled: object, scores: Array) -> Array:
    """A token whose own score is no number is made an id outside the vocabulary, and caught so."""
    size = scores.shape[-1]
    ids = as_ids(sampled, scores).astype(mx.int64)
    inside = mx.clip(ids, 0, size - 1).reshape(*scores.shape[:-1], 1)
    own = mx.take_along_axis(scores, inside, axis=-1).reshape(ids.shape)
    return _guard.clamp(mx.where(mx.isnan(own), -1, ids), size)


def _sample(
    wrapped: Wrapped[object], _: None, /, sampler: object, logprobs: Array, **kwargs: object
) -> object:
    return _guarded(wrapped(sampler, logprobs, **kwargs), logprobs)


def _sample_batch(
    wrapped: Wrapped[Any], _: None, /, logits: Array, *args: object, **kwargs: object
) -> object:
    tokens, logprobs = wrapped(logits, *args, **kwargs)
    return (_guarded(tokens, logits) if logprobs is None else tokens), logprobs


def _one_stage_step(wrapped: Wrapped[Any], _: object, /, *args: object, **kwargs: object) -> object:
    sampled, logprobs = wrapped(*args, **kwargs)
    return _guarded(sampled, logprobs), logprobs


def _guarding(sampler: Sampler) -> Sampler:
    return lambda logprobs: _guarded(sampler(logprobs), logprobs)


def _make_sampler(wrapped: Wrapped[Any], _: None, /, *args: object, **kwargs: object) -> object:
    return _guarding(wrapped(*args, **kwargs))


def _own_sampler(wrapped: Wrapped[object], _: None, /, *args: object, **kwargs: Any) -> object:
    if kwargs.get("sampler") is not None:
        kwargs["sampler"] = _guarding(kwargs["sampler"])
    return wrapped(*args, **kwargs)


def _generate_step(
    wrapped: Wrapped[Any], _: None, /, *args: object, **kwargs: object
) -> Iterator[object]:
    with closing(wrapped(*args, **kwargs)) as steps:
        for step in steps:
            _guard.check(step[0])
            yield step


def _insert(
    wrapped: Wrapped[object], _: object, /, prompts: Any, *args: object, **kwargs: object
) -> object:
    return wrapped([plain_ints(prompt, ID) for prompt in prompts], *args, **kwargs)


def _step(wrapped: Wrapped[BatchStep], _: object, /, *args: object, **kwargs: object) -> object:
    step = wrapped(*args, **kwargs)
    for response in generated_in(step):
        _guard.check(response.token, response.uid)
    return step


FIX = Fix(
    id=ID,
    symptom="A corrupt token id or NaN logits crash the server or come out as text.",
    remedy=(
        "Accepts token ids of any integer type. Clamps sampled ids on the device, and raises "
        "before a bad one or one from NaN is delivered."
    ),
    wraps=(
        generation.inserting(_insert),
        generation.generating(_own_sampler, ONE_STAGE),
        generation.generating(_generate_step),
        *generation.handing_out_tokens(_step),
        generation.sampling(_sample),
        generation.sampling_batch(_sample_batch),
        generation.one_stage_decoding(_one_stage_step),
        OLD_GENERATE.wrap("make_sampler", _make_sampler),
    ),
)
