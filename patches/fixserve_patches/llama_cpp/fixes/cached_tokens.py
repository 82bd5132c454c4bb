"""Replies say how many prompt tokens came from the cache."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from fixserve import Fix, events
from fixserve.protocol.events import Usage
from fixserve.serving.pipeline import current_exchange
from fixserve_patches.features.cached_tokens import SYMPTOM, report_cached_tokens
from fixserve_patches.features.upstream import Wrapped, attached
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.upstream import Context, Llama, native

ID = "llama-cpp.cached-tokens"


@dataclass
class _Counts:
    """Of the latest prompt that a context has read."""

    decoded: int = 0
    cached: int = 0


def _counts_of(context: Context) -> _Counts:
    return attached(context, "counts", _Counts)


def _decode(wrapped: Wrapped[None], context: Context, /, batch: Any) -> None:
    wrapped(batch)
    events.count_step()
    _counts_of(context).decoded += batch.batch.n_tokens


def _generate(
    wrapped: Wrapped[Any], llama: Llama, /, tokens: Sequence[int], *args: object, **kw: object
) -> Generator[int, object, None]:
    """Count what the model really read before its first token."""
    counts, vocabulary = _counts_of(upstream.context_of(llama)), upstream.model_of(llama).vocab
    counts.decoded, usage = 0, exchange.usage if (exchange := current_exchange()) else Usage()
    with closing(wrapped(tokens, *args, **kw)) as steps, suppress(StopIteration):
        token = next(steps)
        counts.cached = max(len(tokens) - counts.decoded, 0)
        events.count_prompt_tokens(reused=counts.cached, computed=len(tokens) - counts.cached)
        usage.prompt, usage.cached, usage.generated = len(tokens), counts.cached, 0
        while True:
            usage.generated += not native.llama_vocab_is_eog(vocabulary, token)
            token = steps.send((yield token))


def _complete(
    wrapped: Wrapped[Any], llama: Llama, /, *args: object, **kw: object
) -> Iterator[object]:
    """For a program that calls the library. The server's response model drops this field."""
    (counts := _counts_of(upstream.context_of(llama))).cached = 0
    for reply in wrapped(*args, **kw):
        if "usage" in reply:
            reply["usage"]["prompt_tokens_details"] = {"cached_tokens": counts.cached}
        yield reply


FIX = Fix(
    id=ID,
    symptom=SYMPTOM,
    remedy=(
        "Adds usage.prompt_tokens_details.cached_tokens, counted at llama_decode, and ends a "
        "stream with its usage when stream_options asks for that."
    ),
    reply_hooks=(report_cached_tokens,),
    seams=(upstream.CONTEXT, upstream.MODEL),
    wraps=(
        upstream.decoding(_decode),
        upstream.generating(_generate),
        upstream.completing(_complete),
    ),
)
