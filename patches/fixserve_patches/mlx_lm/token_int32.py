"""Token ids of any integer type work, and corrupt ones go nowhere."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from weakref import WeakValueDictionary

import wrapt

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm import graceful_decode
from fixserve_patches.mlx_lm.recovery.ticket import Ticket
from fixserve_patches.mlx_lm.rows import Row, on_insert
from fixserve_patches.mlx_lm.upstream import (
    GENERATE,
    ONE_STAGE,
    RESPONDER,
    STAGED,
    Wrapped,
    generated_in,
    issue,
    mx,
    on_single_path,
)
from fixserve_patches.mlx_shared.failure import BadTokenError
from fixserve_patches.mlx_shared.token_ids import Fence, as_ids, plain_ints

ID = "mlx-lm.token-int32"


_fence = Fence(ID)
_stand_ins: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _widened(sampler: Any) -> Any:
    """Ids of mixed types are joined into one array, which can turn them into floats."""
    # Upstream's samplers return uint32, and it batches the rows that share one.
    if sampler is None or getattr(sampler, "__module__", "") in ("mlx_lm.sample_utils", GENERATE):
        return sampler
    # Hosts batch the rows that share a sampler too, so each sampler gets one stand-in.
    return _stand_ins.setdefault(id(sampler), wrapt.FunctionWrapper(sampler, _sample_wide))


def _sample_wide(sampler: Wrapped, _: Any, args: Any, kwargs: Any) -> Any:
    ids = as_ids(sampler(*args, **kwargs), args[0])
    return ids if ids.dtype == mx.uint32 else ids.astype(mx.int64)


def _convert_row(row: Row) -> None:
    row.segments = [plain_ints(segment, ID) for segment in row.segments]
    if row.all_tokens is not None:
        row.all_tokens = plain_ints(row.all_tokens, ID)
    row.sampler = _widened(row.sampler)


def _new_generator(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> None:
    if "sampler" in kwargs:
        kwargs["sampler"] = _widened(kwargs["sampler"])
    wrapped(*args, **kwargs)


def _staged_step(wrapped: Wrapped, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    batch._next_tokens = _fence.clamp(batch._next_tokens, batch._next_logprobs[0].shape[-1])
    # Left lazy, it would finish with the next step, and reading it would wait for that step.
    mx.async_eval(batch._next_tokens)
    return result


def _one_stage_step(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    sampled, logprobs = wrapped(*args, **kwargs)
    return _fence.clamp(sampled, logprobs[0].shape[-1]), logprobs


def _next(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    step = wrapped(*args, **kwargs)
    for response in generated_in(step):
        _fence.check(response.token, response.logprobs.shape[-1], response.uid)
    return step


def _generate(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    if (sampler := kwargs.get("sampler")) is not None:
        kwargs["sampler"] = lambda logprobs: _fence.clamp(
            as_ids(sampler(logprobs), logprobs), logprobs.shape[-1]
        )
    with closing(wrapped(*args, **kwargs)) as steps:
        for step in steps:
            _fence.check(step[0], step[1].shape[-1])
            yield step


def _stream_generate(
    wrapped: Wrapped, _: None, /, model: Any, tokenizer: Any, prompt: Any, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(prompt, (str, mx.array)):
        prompt = plain_ints(prompt, ID)
    return wrapped(model, tokenizer, prompt, *args, **kwargs)


def _next_request(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    request = wrapped(*args, **kwargs)
    if request is not None and isinstance(request[0], Ticket):
        request[0].inspect = _reject_nan
    return request


def _reject_nan(ticket: Ticket, response: Any) -> None:
    # The server has already read this number, and one NaN logit makes all of them NaN.
    if not math.isfinite(response.logprob):
        raise BadTokenError(ID, "log-probabilities that are not numbers", ticket.uid)


FIX = Fix(
    id=ID,
    symptom="A corrupt token id or NaN logits crash the server or come out as text.",
    remedy=(
        "Accepts token ids of any integer type. Clamps sampled ids on the device, so that none "
        "reads stray memory. After a bad id or NaN it empties the prompt cache and recomputes "
        "that sequence once, then fails it alone."
    ),
    links=(issue(1505),),
    requires=(graceful_decode.ID,),
    wraps=(
        *on_insert(_convert_row),
        *on_single_path(_generate),
        Wrap(f"{GENERATE}:stream_generate", _stream_generate, parameters=("tokenizer", "prompt")),
        Wrap(f"{GENERATE}:BatchGenerator.__init__", _new_generator, parameters=("sampler",)),
        Wrap(f"{GENERATE}:BatchGenerator._next", _next),
        Wrap(f"{GENERATE}:BatchGenerator._step", _one_stage_step, versions=ONE_STAGE),
        Wrap(f"{GENERATE}:GenerationBatch._step", _staged_step, versions=STAGED),
        Wrap(f"{RESPONDER}._next_request", _next_request),
    ),
)
