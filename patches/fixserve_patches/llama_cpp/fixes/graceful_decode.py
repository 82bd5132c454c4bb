"""After one failed llama_decode, later requests fail or read a stale cache.

Keeps the token count and the native cache in agreement, and reads the tokens again where the cache
cannot be trimmed. A failed decode is retried in smaller batches, then fails that request with its
cause. An image is kept through all that, and no later prompt is answered from it.
"""

import re
from collections.abc import Sequence
from typing import Any

from fixserve import ApiError, ModuleFix, Proceed, RequestError
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.contents import Contents
from fixserve_patches.llama_cpp.adapter.context_state import (
    CONTEXT_STATE,
    contents_of,
    memory_of,
    start_over,
)
from fixserve_patches.llama_cpp.adapter.memory import has_fresh_logits, set_token_count
from fixserve_patches.llama_cpp.adapter.saved_states import mark_contents, marked_contents
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.llama_cpp.adapter.watchers import WATCHERS
from fixserve_patches.shared.checkpoints.tokens import common_length, pack

FIX = ModuleFix(__name__, seams=CONTEXT_STATE, wraps=list(WATCHERS))

_SMALLEST_BATCH = 32
_INVALID_INPUT = -1
_OUT_OF_MEMORY = -2
_CAUSES = {
    1: "the context is full; shorten the prompt or raise n_ctx",
    2: "it was aborted; send the request again",
    _INVALID_INPUT: "the input is invalid; check that every token id is in the vocabulary",
    _OUT_OF_MEMORY: "it ran out of memory; lower n_batch or n_ctx",
}


class DecodeError(ApiError, RuntimeError):
    """llama_decode has failed, and smaller batches have not helped."""

    def __init__(self, code: int) -> None:
        cause = _CAUSES.get(code, "the computation failed; see the server's log")
        name = "out_of_memory" if code == _OUT_OF_MEMORY else "generation_failed"
        super().__init__(f"llama_decode returned {code}: {cause}.", code=name)


class LostStateError(ApiError, RuntimeError):
    """The context would have to compute again what its tokens do not give."""

    def __init__(self) -> None:
        message = (
            "The context cannot go back that far, and holds an image, a sound or other state that "
            "its tokens do not give. Send the whole request again."
        )
        super().__init__(message, code="generation_failed")


@FIX.after(upstream.loading)
def _start_watching(result: None, llama: Llama, /) -> None:
    contents_of(llama)


@FIX.after(upstream.saving_state)
def _save_state(result: Any, llama: Llama, /) -> None:
    mark_contents(result, contents_of(llama).as_saved())


@FIX.after(upstream.loading_state)
def _load_state(result: None, llama: Llama, /, state: object) -> None:
    contents_of(llama).after_load(llama, marked_contents(state))


@FIX.around(upstream.evaluating)
def _eval(proceed: Proceed[None], llama: Llama, /, tokens: Sequence[int]) -> None:
    if upstream.context_of(llama).memory is None:  # an encoder has no cache
        return proceed()
    contents = contents_of(llama)
    contents.before_eval(llama)
    start = llama.n_tokens
    end = start + len(tokens)
    if not contents.trim_to(start):
        FIX.record("retried", f"reading up to {start} tokens again: no way to trim")
        if not _fall_back(llama, contents):
            raise LostStateError
    usual_batch = llama.n_batch
    has_retried = False
    try:
        while True:
            code = _try_to_read(proceed, llama, contents, start, tokens)
            if code is None:
                return None
            failed_batch = min(llama.n_batch, end - llama.n_tokens)
            is_sound = _settle(llama, contents)
            is_hopeless = code == _INVALID_INPUT or end > llama.n_ctx()
            is_smallest = has_retried and failed_batch <= _SMALLEST_BATCH
            if not is_sound or is_hopeless or is_smallest:
                FIX.record("refused", f"one request, after llama_decode returned {code}")
                raise DecodeError(code) from None
            FIX.record("retried", f"in smaller batches, after llama_decode returned {code}")
            has_retried = True
            llama.n_batch = min(llama.n_batch, max(failed_batch // 4, _SMALLEST_BATCH))
    finally:
        llama.n_batch = usual_batch


def _try_to_read(
    proceed: Proceed[None], llama: Llama, contents: Contents, start: int, tokens: Sequence[int]
) -> int | None:
    """Read what is missing before `start`, then the rest of `tokens`. Return a failure's code."""
    try:
        if llama.n_tokens < start:
            proceed(tokens=llama.input_ids[llama.n_tokens : start].tolist())
        proceed(tokens=tokens[llama.n_tokens - start :])
    except RuntimeError as error:
        return _code_of(error)
    finally:
        contents.after_eval(llama)
    return None


def _settle(llama: Llama, contents: Contents) -> bool:
    """Undo a failed call, and return whether the request can go on.

    The call may have read part of its batch, or half updated a recurrent state.
    """
    if not memory_of(llama).recurrent and contents.trim_to(llama.n_tokens):
        set_token_count(llama, llama.n_tokens)
        return True
    return _fall_back(llama, contents)


def _fall_back(llama: Llama, contents: Contents) -> bool:
    """Go back to a sound state. Return whether `input_ids` lead on from there to the present."""
    if contents.resume_before(llama, llama.n_tokens):
        return True
    is_reproducible = contents.is_reproducible
    start_over(llama)
    return is_reproducible


def _code_of(error: RuntimeError) -> int:
    """Return llama_decode's code in this error, or raise the error if it is another."""
    found = re.fullmatch(r"llama_decode returned (-?\d+)", str(error))
    if not found:
        raise error
    return int(found[1])


@FIX.around(upstream.generating)
def _generate(
    proceed: Proceed[Any], llama: Llama, /, tokens: Sequence[int], reset: bool = True
) -> object:
    """Trim the context to the shared prefix, where upstream would get that wrong.

    Where newer releases cannot trim, they read an image's stand-in tokens as text. They also trim
    before `eval` does, and miss a window whose rows are gone.
    """
    contents = contents_of(llama)
    if reset and llama.n_tokens and (memory_of(llama).window or not contents.is_reproducible):
        contents.before_generate(llama)
        _keep_shared_prefix(llama, contents, tokens)
    yield from proceed()


def _keep_shared_prefix(llama: Llama, contents: Contents, tokens: Sequence[int]) -> None:
    shared = common_length(upstream.packed_tokens(llama), pack(tokens))
    if shared == len(tokens) == llama.n_tokens and has_fresh_logits(llama):
        return
    # The last token is read again, for its logits.
    kept = contents.outside_media(max(min(shared, len(tokens) - 1), 0))
    media_ends = [span.stop for span in contents.spans if span.kind == "media"]
    if contents.trim_to(kept):
        set_token_count(llama, kept)
    elif not contents.resume_before(llama, kept):
        FIX.record("retried", f"reading {kept} tokens again: no way to trim")
        start_over(llama)
    if any(llama.n_tokens < end <= shared for end in media_ends):
        FIX.record("refused", "one request, whose image would have been lost")
        raise LostStateError


@FIX.before(upstream.sampling)
def _sample(ctx: upstream.Context, idx: int = -1) -> None:
    """Refuse to sample from a decode that gave no logits, which would abort the process."""
    if not upstream.native.llama_get_logits_ith(ctx.ctx, idx):
        FIX.record("refused", "one request, because the model gave no logits")
        message = "This model gives no logits to sample from. Load it without `embedding`."
        raise RequestError("model", message)


@FIX.around(upstream.adding_sequence)
def _add_sequence(proceed: Proceed[object], /, batch: Sequence[int]) -> None:
    """Skip an empty text, for which upstream marks token -1 as an output and corrupts the heap."""
    if len(batch):
        proceed()
