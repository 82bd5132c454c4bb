"""Token ids of any integer type work, and corrupt ones go nowhere."""

import math
import operator
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from weakref import WeakValueDictionary

import wrapt

from fixserve import Fix, Wrap, record
from fixserve_patches.mlx_lm import graceful_decode
from fixserve_patches.mlx_lm.recovery.failure import BadTokenError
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

ID = "mlx-lm.token-int32"


class _Fence(threading.local):
    """Keeps bad ids out of the model without waiting for the device.

    A sampled id is fed to the next step before Python sees it, so it is clamped on the device
    to the last id. Only when that id comes out are the recent raw ids read.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[Any, int]] = deque(maxlen=1024)

    def clamp(self, ids: Any, vocabulary_size: int) -> Any:
        last = vocabulary_size - 1
        self._recent.append((ids, last))
        if ids.dtype == mx.uint32:
            return mx.minimum(ids, last)
        wide = ids.astype(mx.int64)
        return mx.where((wide < 0) | (wide > last), last, wide).astype(mx.uint32)

    def check(self, token: int, logprobs: Any, uid: int | None = None) -> None:
        if token == logprobs.shape[-1] - 1:
            recent = [(ids.reshape(-1).tolist(), last) for ids, last in self._recent]
            self._recent.clear()
            if any(not 0 <= raw <= last for ids, last in recent for raw in ids):
                raise BadTokenError(ID, "a token id outside the vocabulary", uid)


_fence = _Fence()
_stand_ins: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _as_ids(sampled: Any, logprobs: Any) -> Any:
    if not isinstance(sampled, mx.array):
        values = sampled.tolist() if hasattr(sampled, "tolist") else sampled
        sampled = mx.array(values).reshape(logprobs.shape[:-1])
    if not mx.issubdtype(sampled.dtype, mx.integer):
        raise TypeError(f"A sampler must return integer token ids, not {sampled.dtype}.")
    return sampled


def _widened(sampler: Any) -> Any:
    """Ids of mixed types are joined into one array, which can turn them into floats."""
    # Upstream's samplers return uint32, and it batches the rows that share one.
    if sampler is None or getattr(sampler, "__module__", "") in ("mlx_lm.sample_utils", GENERATE):
        return sampler
    # Hosts batch the rows that share a sampler too, so each sampler gets one stand-in.
    return _stand_ins.setdefault(id(sampler), wrapt.FunctionWrapper(sampler, _sample_wide))


def _sample_wide(sampler: Wrapped, _: Any, args: Any, kwargs: Any) -> Any:
    ids = _as_ids(sampler(*args, **kwargs), args[0])
    return ids if ids.dtype == mx.uint32 else ids.astype(mx.int64)


def _plain_ints(tokens: Any) -> Any:
    if isinstance(tokens, list) and set(map(type, tokens)) <= {int}:
        return tokens
    record(ID, "repaired", "converted token ids to Python integers", once=True)
    items = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    return [operator.index(item.item() if hasattr(item, "item") else item) for item in items]


def _convert_row(row: Row) -> None:
    row.segments = [_plain_ints(segment) for segment in row.segments]
    if row.all_tokens is not None:
        row.all_tokens = _plain_ints(row.all_tokens)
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
        _fence.check(response.token, response.logprobs, response.uid)
    return step


def _generate(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    if (sampler := kwargs.get("sampler")) is not None:
        kwargs["sampler"] = lambda logprobs: _fence.clamp(
            _as_ids(sampler(logprobs), logprobs), logprobs.shape[-1]
        )
    with closing(wrapped(*args, **kwargs)) as steps:
        for step in steps:
            _fence.check(step[0], step[1])
            yield step


def _stream_generate(
    wrapped: Wrapped, _: None, /, model: Any, tokenizer: Any, prompt: Any, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(prompt, (str, mx.array)):
        prompt = _plain_ints(prompt)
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
