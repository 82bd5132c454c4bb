"""The Python token count and the native cache agree, whatever `llama_decode` does."""

import re
from collections.abc import Sequence
from typing import Any

from fixserve import ApiError, Fix, RequestError, record
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.memory import MEMORY, Memory, set_token_count, start_over
from fixserve_patches.llama_cpp.adapter.upstream import Context, Llama, held_tokens, native

ID = "llama-cpp.graceful-decode"

_SMALLEST_BATCH = 32
_INVALID_INPUT = -1
_CAUSES = {
    1: "the context is full; shorten the prompt or raise n_ctx",
    2: "it was aborted; send the request again",
    _INVALID_INPUT: "the input is invalid; check that every token id is in the vocabulary",
    -2: "it ran out of memory; lower n_batch or n_ctx",
}


class DecodeError(ApiError, RuntimeError):
    def __init__(self, code: int) -> None:
        cause = _CAUSES.get(code, "the computation failed; see the server's log")
        name = "out_of_memory" if code == -2 else "generation_failed"
        super().__init__(f"llama_decode returned {code}: {cause}.", code=name)


def _eval(wrapped: Wrapped[object], llama: Llama, /, tokens: Sequence[int]) -> None:
    if upstream.context_of(llama).memory is None:  # an encoder has no cache
        wrapped(tokens)
        return
    start, usual_batch = llama.n_tokens, llama.n_batch
    wanted: list[int] | None = None
    retried = False
    try:
        while True:
            if not Memory.of(llama).rewind(llama.n_tokens):
                wanted = wanted or [*llama.input_ids[:start].tolist(), *tokens]
                record(ID, "retried", f"reading {llama.n_tokens} tokens again: no way to trim")
                start_over(llama)
            try:
                wrapped(tokens if wanted is None else wanted[llama.n_tokens :])
                return
            except RuntimeError as error:
                code = _code_of(error)
            wanted = wanted or [*llama.input_ids[:start].tolist(), *tokens]
            pending = len(wanted) - llama.n_tokens
            can_shrink = min(llama.n_batch, pending) > _SMALLEST_BATCH
            hopeless = code == _INVALID_INPUT or len(wanted) > llama.n_ctx()
            if hopeless or (retried and not can_shrink):
                _settle(llama)
                record(ID, "refused", f"one request, after llama_decode returned {code}")
                raise DecodeError(code) from None
            record(ID, "retried", f"in smaller batches, after llama_decode returned {code}")
            retried = True
            llama.n_batch = min(
                llama.n_batch, max(min(llama.n_batch, pending) // 4, _SMALLEST_BATCH)
            )
            _settle(llama)
    finally:
        llama.n_batch = usual_batch


def _settle(llama: Llama) -> None:
    """A failed call may have read part of its batch, or half updated a recurrent state."""
    memory = Memory.of(llama)
    if not memory.recurrent and memory.rewind(llama.n_tokens):
        set_token_count(llama, llama.n_tokens)
    else:
        start_over(llama)


def _code_of(error: RuntimeError) -> int:
    if not (found := re.fullmatch(r"llama_decode returned (-?\d+)", str(error))):
        raise error
    return int(found[1])


def _generate(
    wrapped: Wrapped[Any], llama: Llama, /, tokens: Sequence[int], *args: object, **kwargs: object
) -> object:
    """Newer releases trim before `eval` does, and miss a window whose rows are gone."""
    memory = Memory.of(llama)
    if memory.window and llama.n_tokens and kwargs.get("reset", True):
        shared = llama.longest_token_prefix(held_tokens(llama), tokens[:-1])
        if memory.rewind(shared):
            set_token_count(llama, shared)
        else:
            record(ID, "retried", f"reading {shared} tokens again: their window is gone")
            start_over(llama)
    yield from wrapped(tokens, *args, **kwargs)


def _sample(wrapped: Wrapped[object], _: object, /, ctx: Context, idx: int = -1) -> object:
    """Sampling from a decode that gave no logits aborts the process."""
    if not native.llama_get_logits_ith(ctx.ctx, idx):
        record(ID, "refused", "one request, because the model gave no logits")
        message = "This model gives no logits to sample from. Load it without `embedding`."
        raise RequestError("model", message)
    return wrapped(ctx, idx)


def _add_sequence(
    wrapped: Wrapped[object], _: object, /, batch: Any, *args: object, **kwargs: object
) -> None:
    """For an empty text, upstream marks token -1 as an output, which corrupts the heap."""
    if len(batch):
        wrapped(batch, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="After one failed llama_decode, later requests fail or read a stale cache.",
    remedy=(
        "Keeps the token count and the native cache in agreement, and reads the tokens again "
        "where the cache cannot be trimmed. A failed decode is retried in smaller batches, then "
        "fails that request with its cause."
    ),
    seams=MEMORY,
    wraps=(
        upstream.evaluating(_eval),
        upstream.generating(_generate),
        upstream.sampling(_sample),
        upstream.adding_sequence(_add_sequence),
    ),
)
