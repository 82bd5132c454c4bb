"""A corrupt token id or NaN logits crash the server or come out as text.

Accepts token ids of any integer type. Clamps sampled ids on the device, so that none reads stray
memory. After a bad id or NaN it empties the prompt cache and recomputes that sequence once, then
fails it alone.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import wrapt

from fixserve import Changes, ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import Array, BatchStep, Sampler, generated_in, mx
from fixserve_patches.mlx.failure import BadTokenError
from fixserve_patches.mlx.token_ids import TokenIdGuard, as_ids, plain_ints
from fixserve_patches.mlx_lm.adapter import generation, rows, server, types, upstream
from fixserve_patches.mlx_lm.adapter.state import PROCESS

FIX = ModuleFix(
    __name__,
    links=(upstream.issue(1505),),
    requires=("mlx-lm.graceful-decode",),
    seams=generation.SAMPLED,
)

# oMLX has a copy of upstream's samplers, and checks on each step that its rows still have them.
_OWN_MODULES = (upstream.SAMPLING.path, upstream.GENERATE.path, "omlx.")
_guard = TokenIdGuard(FIX.id)


def _widened(sampler: Sampler | None) -> Sampler | None:
    """Return a sampler whose ids can share an array with those of any other.

    Ids of mixed types are joined into one array, which can turn them into floats.
    """
    # Upstream's samplers return uint32, and it batches the rows that share one.
    if sampler is None or str(getattr(sampler, "__module__", "")).startswith(_OWN_MODULES):
        return sampler
    # Hosts batch the rows that share a sampler too, so each sampler gets one wrapper.
    wrapper = wrapt.FunctionWrapper(sampler, _sample_wide)
    return PROCESS.widened_samplers.setdefault(id(sampler), wrapper)


def _sample_wide(sampler: Callable[..., object], _: object, args: Any, kwargs: Any) -> Array:
    ids = as_ids(sampler(*args, **kwargs), args[0])
    return ids if ids.dtype == mx.uint32 else ids.astype(mx.int64)


@FIX.at(rows.entering)
def _convert_row(row: rows.Row) -> None:
    row.segments = [plain_ints(segment, FIX.id) for segment in row.segments]
    if row.all_tokens is not None:
        row.all_tokens = plain_ints(row.all_tokens, FIX.id)
    row.sampler = _widened(row.sampler)


@FIX.before(generation.making_generator)
def _widen_default_sampler(sampler: Sampler | None = None) -> Changes:
    return {"sampler": _widened(sampler)}


@FIX.after(generation.decoding)
def _clamp_staged_step(result: object, batch: types.Batch, /) -> None:
    # Left lazy, it would finish with the next step, and reading it would wait for that step.
    mx.async_eval(generation.replace_sampled(batch, _guard.clamp))


@FIX.after(generation.one_stage_decoding)
def _clamp_one_stage_step(result: tuple[Array, list[Array]], /) -> object:
    sampled, logprobs = result
    return _guard.clamp(sampled, logprobs[0].shape[-1]), logprobs


@FIX.after(generation.stepping)
def _check_step(result: BatchStep, /) -> None:
    for response in generated_in(result):
        _guard.check(response.token, response.uid, response.logprobs.shape[-1])


@FIX.around(*generation.ALONE)
def _guard_sequence(proceed: Proceed[Any], /, sampler: Any = None) -> Iterator[object]:
    def clamped(logprobs: Array) -> Array:
        return _guard.clamp(as_ids(sampler(logprobs), logprobs), logprobs.shape[-1])

    steps = proceed() if sampler is None else proceed(sampler=clamped)
    with closing(steps):
        for step in steps:
            token, logprobs, *_ = step
            _guard.check(token, size=logprobs.shape[-1])
            yield step


@FIX.before(generation.streaming)
def _convert_prompt(prompt: object) -> Changes:
    return None if isinstance(prompt, (str, mx.array)) else {"prompt": plain_ints(prompt, FIX.id)}


@FIX.at(server.taken_up)
def _watch_for_nan(job: server.Job) -> None:
    job.check_response = _reject_nan


def _reject_nan(response: types.Response, uid: int | None) -> None:
    # The server has already read this number, and one NaN logit makes all of them NaN.
    if not math.isfinite(response.logprob):
        raise BadTokenError(FIX.id, "log-probabilities that are not numbers", uid)
