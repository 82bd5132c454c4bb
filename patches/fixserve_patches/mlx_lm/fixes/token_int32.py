"""Token ids of any integer type work, and corrupt ones go nowhere."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from weakref import WeakValueDictionary

import wrapt

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.core import Array, BatchStep, Sampler, generated_in, mx
from fixserve_patches.features.mlx.failure import BadTokenError
from fixserve_patches.features.mlx.token_ids import TokenIdGuard, as_ids, plain_ints
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter import generation
from fixserve_patches.mlx_lm.adapter.rows import Row, entering
from fixserve_patches.mlx_lm.adapter.server import Job, taken_up
from fixserve_patches.mlx_lm.adapter.types import Batch, Response
from fixserve_patches.mlx_lm.adapter.upstream import GENERATE, issue

ID = "mlx-lm.token-int32"

_OWN_MODULES = ("mlx_lm.sample_utils", GENERATE.path)
_guard = TokenIdGuard(ID)
_stand_ins: WeakValueDictionary[int, Sampler] = WeakValueDictionary()


def _widened(sampler: Sampler | None) -> Sampler | None:
    """Ids of mixed types are joined into one array, which can turn them into floats."""
    # Upstream's samplers return uint32, and it batches the rows that share one.
    if sampler is None or getattr(sampler, "__module__", "") in _OWN_MODULES:
        return sampler
    # Hosts batch the rows that share a sampler too, so each sampler gets one stand-in.
    return _stand_ins.setdefault(id(sampler), wrapt.FunctionWrapper(sampler, _sample_wide))


def _sample_wide(sampler: Wrapped[object], _: object, args: Any, kwargs: Any) -> Array:
    ids = as_ids(sampler(*args, **kwargs), args[0])
    return ids if ids.dtype == mx.uint32 else ids.astype(mx.int64)


def _convert_row(row: Row) -> None:
    row.segments = [plain_ints(segment, ID) for segment in row.segments]
    if row.all_tokens is not None:
        row.all_tokens = plain_ints(row.all_tokens, ID)
    row.sampler = _widened(row.sampler)


def _new_generator(wrapped: Wrapped[object], _: object, /, *args: object, **kwargs: Any) -> None:
    if "sampler" in kwargs:
        kwargs["sampler"] = _widened(kwargs["sampler"])
    wrapped(*args, **kwargs)


def _staged_step(wrapped: Wrapped[object], batch: Batch, /, *args: object, **kw: object) -> object:
    result = wrapped(*args, **kw)
    # Left lazy, it would finish with the next step, and reading it would wait for that step.
    mx.async_eval(generation.replace_sampled(batch, _guard.clamp))
    return result


def _one_stage_step(
    wrapped: Wrapped[tuple[Array, list[Array]]], _: object, /, *args: object, **kwargs: object
) -> object:
    sampled, logprobs = wrapped(*args, **kwargs)
    return _guard.clamp(sampled, logprobs[0].shape[-1]), logprobs


def _next(wrapped: Wrapped[BatchStep], _: object, /, *args: object, **kwargs: object) -> BatchStep:
    step = wrapped(*args, **kwargs)
    for response in generated_in(step):
        _guard.check(response.token, response.uid, response.logprobs.shape[-1])
    return step


def _generate(wrapped: Wrapped[Any], _: None, /, *args: object, **kwargs: Any) -> Iterator[object]:
    if (sampler := kwargs.get("sampler")) is not None:
        kwargs["sampler"] = lambda logprobs: _guard.clamp(
            as_ids(sampler(logprobs), logprobs), logprobs.shape[-1]
        )
    with closing(wrapped(*args, **kwargs)) as steps:
        for step in steps:
            _guard.check(step[0], size=step[1].shape[-1])
            yield step


def _stream_generate(
    wrapped: Wrapped[object],
    _: None,
    /,
    model: object,
    tokenizer: object,
    prompt: object,
    *args: object,
    **kwargs: object,
) -> object:
    if not isinstance(prompt, (str, mx.array)):
        prompt = plain_ints(prompt, ID)
    return wrapped(model, tokenizer, prompt, *args, **kwargs)


def _take_up(job: Job) -> None:
    job.check_response = _reject_nan


def _reject_nan(response: Response, uid: int | None) -> None:
    # The server has already read this number, and one NaN logit makes all of them NaN.
    if not math.isfinite(response.logprob):
        raise BadTokenError(ID, "log-probabilities that are not numbers", uid)


FIX = Fix(
    id=ID,
    symptom="A corrupt token id or NaN logits crash the server or come out as text.",
    remedy=(
        "Accepts token ids of any integer type. Clamps sampled ids on the device, so that none "
        "reads stray memory. After a bad id or NaN it empties the prompt cache and recomputes "
        "that sequence once, then fails it alone."
    ),
    links=(issue(1505),),
    requires=("mlx-lm.graceful-decode",),
    seams=generation.SAMPLED,
    wraps=(
        taken_up(_take_up),
        entering(_convert_row),
        *generation.alone(_generate),
        generation.streaming(_stream_generate),
        generation.making_generator(_new_generator),
        generation.stepping(_next),
        generation.one_stage_decoding(_one_stage_step),
        generation.decoding(_staged_step),
    ),
)
