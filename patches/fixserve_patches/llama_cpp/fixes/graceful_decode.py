"""After one failed llama_decode, later requests fail or read a stale cache.

Keeps the token count and the native cache in agreement, and reads the tokens again where the cache
cannot be trimmed. A failed decode is retried in smaller batches, then fails that request with its
cause.
"""

import re
from collections.abc import Sequence
from typing import Any

from fixserve import ApiError, ModuleFix, Proceed, RequestError, temporarily
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.memory import MEMORY, Memory, set_token_count, start_over

FIX = ModuleFix(__name__, seams=MEMORY)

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


@FIX.at(upstream.evaluating)
def _eval(proceed: Proceed[None], llama: upstream.Llama, /, tokens: Sequence[int]) -> None:
    if upstream.context_of(llama).memory is None:  # an encoder has no cache
        return proceed()
    start, retried = llama.n_tokens, False
    wanted: list[int] | None = None
    with temporarily(llama, "n_batch", llama.n_batch):
        while True:
            if not Memory.of(llama).rewind(llama.n_tokens):
                wanted = wanted or [*llama.input_ids[:start].tolist(), *tokens]
                FIX.record("retried", f"reading {llama.n_tokens} tokens again: no way to trim")
                start_over(llama)
            try:
                return proceed(tokens=tokens if wanted is None else wanted[llama.n_tokens :])
            except RuntimeError as error:
                code = _code_of(error)
            wanted = wanted or [*llama.input_ids[:start].tolist(), *tokens]
            failed = min(llama.n_batch, len(wanted) - llama.n_tokens)
            hopeless = code == _INVALID_INPUT or len(wanted) > llama.n_ctx()
            _settle(llama)
            if hopeless or (retried and failed <= _SMALLEST_BATCH):
                FIX.record("refused", f"one request, after llama_decode returned {code}")
                raise DecodeError(code) from None
            FIX.record("retried", f"in smaller batches, after llama_decode returned {code}")
            retried, llama.n_batch = True, min(llama.n_batch, max(failed // 4, _SMALLEST_BATCH))


def _settle(llama: upstream.Llama) -> None:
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


@FIX.at(upstream.generating)
def _generate(
    proceed: Proceed[Any], llama: upstream.Llama, /, tokens: Sequence[int], reset: bool = True
) -> object:
    """Newer releases trim before `eval` does, and miss a window whose rows are gone."""
    memory = Memory.of(llama)
    if memory.window and llama.n_tokens and reset:
        shared = llama.longest_token_prefix(upstream.held_tokens(llama), tokens[:-1])
        if memory.rewind(shared):
            set_token_count(llama, shared)
        else:
            FIX.record("retried", f"reading {shared} tokens again: their window is gone")
            start_over(llama)
    yield from proceed()


@FIX.at(upstream.sampling)
def _sample(ctx: upstream.Context, idx: int = -1) -> None:
    """Sampling from a decode that gave no logits aborts the process."""
    if not upstream.native.llama_get_logits_ith(ctx.ctx, idx):
        FIX.record("refused", "one request, because the model gave no logits")
        message = "This model gives no logits to sample from. Load it without `embedding`."
        raise RequestError("model", message)


@FIX.at(upstream.adding_sequence)
def _add_sequence(proceed: Proceed[object], /, batch: Sequence[int]) -> None:
    """For an empty text, upstream marks token -1 as an output, which corrupts the heap."""
    if len(batch):
        proceed()
