"""A corrupt token id or NaN logits crash the server or come out as text.

Accepts token ids of any integer type. Clamps sampled ids on the device, and raises before a bad one
or one from NaN is delivered.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from fixserve import Changes, ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import Array, BatchStep, Sampler, generated_in, mx
from fixserve_patches.mlx.token_ids import TokenIdGuard, as_ids, plain_ints
from fixserve_patches.mlx_vlm.adapter import generation, upstream

FIX = ModuleFix(__name__)

_guard = TokenIdGuard(FIX.id, "a token id outside the vocabulary, or scores that are not numbers")


def _guarded(sampled: object, scores: Array) -> Array:
    """Return the sampled ids, clamped to the vocabulary.

    A token whose own score is NaN first becomes an id outside the vocabulary, and is caught as one.
    """
    size = scores.shape[-1]
    ids = as_ids(sampled, scores).astype(mx.int64)
    inside = mx.clip(ids, 0, size - 1).reshape(*scores.shape[:-1], 1)
    own_scores = mx.take_along_axis(scores, inside, axis=-1).reshape(ids.shape)
    return _guard.clamp(mx.where(mx.isnan(own_scores), -1, ids), size)


@FIX.after(generation.sampling)
def _guard_sample(result: object, /, logprobs: Array) -> Array:
    return _guarded(result, logprobs)


@FIX.after(generation.sampling_batch)
def _guard_batch_sample(result: tuple[Array, Array | None], /, logits: Array) -> object:
    """Guard tokens that were picked from raw logits. All others have passed through `sampling`."""
    tokens, logprobs = result
    return (_guarded(tokens, logits), None) if logprobs is None else None


@FIX.after(generation.one_stage_decoding)
def _guard_one_stage_step(result: tuple[Array, Array], /) -> object:
    tokens, logprobs = result
    return _guarded(tokens, logprobs), logprobs


def _guarding(sampler: Sampler) -> Sampler:
    return lambda logprobs: _guarded(sampler(logprobs), logprobs)


@FIX.before(generation.generating, versions=upstream.ONE_STAGE)
def _guard_given_sampler(sampler: Sampler | None = None) -> Changes:
    return None if sampler is None else {"sampler": _guarding(sampler)}


@FIX.after(upstream.OLD_GENERATE.function("make_sampler"))
def _guard_made_sampler(result: Sampler, /) -> Sampler:
    return _guarding(result)


@FIX.around(generation.generating)
def _check_each_token(proceed: Proceed[Any], /) -> Iterator[object]:
    with closing(proceed()) as steps:
        for step in steps:
            _guard.check(step[0])
            yield step


@FIX.before(generation.inserting)
def _convert_prompts(prompts: list[object]) -> Changes:
    return {"prompts": [plain_ints(prompt, FIX.id) for prompt in prompts]}


@FIX.after(*generation.HANDING_OUT)
def _check_batch_tokens(result: BatchStep, /) -> None:
    for response in generated_in(result):
        _guard.check(response.token, response.uid)
