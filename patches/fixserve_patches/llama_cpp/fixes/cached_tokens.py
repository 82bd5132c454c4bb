"""Replies do not say how much of the prompt was cached.

Adds usage.prompt_tokens_details.cached_tokens, counted at llama_decode, and ends a stream with its
usage when stream_options asks for that.
"""

import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from fixserve import ModuleFix, Proceed, attached, current_exchange, progress, records
from fixserve.journal.reporting import report, working_on
from fixserve.protocol.events import Usage
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.upstream import Context, Llama, context_of, model_of, native
from fixserve_patches.shared.cached_tokens import report_cached_tokens
from fixserve_patches.shared.recent_prompts import report_prompt

FIX = ModuleFix(__name__, reply_hooks=(report_cached_tokens,), seams=(context_of, model_of))


def _counts_of(context: Context) -> Counter[str]:
    """The "decoded" and "cached" tokens of the latest prompt that it has read, or "is_reading"."""
    return attached(context, "counts", Counter[str])


@FIX.after(upstream.decoding)
def _decode(result: None, context: Context, /, batch: Any) -> None:
    progress.count_step()
    (counts := _counts_of(context))["decoded"] += (size := batch.batch.n_tokens)
    if counts["is_reading"]:
        report(computed=size, read=batch.batch.pos[size - 1] + 1)


@FIX.before(upstream.chatting)
def _chat(llama: Llama, /) -> None:
    """A handler for images reads all of its prompt itself, before it generates."""
    _counts_of(context_of(llama))["is_read_anew"] = upstream.sees_images(llama)


@FIX.around(upstream.generating)
def _generate(
    proceed: Proceed[Any], llama: Llama, /, tokens: Sequence[int]
) -> Generator[int, object, None]:
    """Count what the model really read before its first token."""
    counts, vocabulary = _counts_of(context_of(llama)), model_of(llama).vocab
    counts["decoded"], usage = 0, exchange.usage if (exchange := current_exchange()) else Usage()
    counts["is_reading"], number = True, working_on.get()
    is_read_anew = counts.pop("is_read_anew", False)
    report_prompt(tokens)
    report(began=time.time())
    with closing(proceed()) as steps, ExitStack() as ending, suppress(StopIteration):
        token = next(steps)
        counts["is_reading"] = False
        report(first_token=time.time(), computed=0)
        ending.callback(lambda: report(number, generated=usage.generated or 0))
        if is_read_anew:
            counts["decoded"] = len(tokens)
        counts["cached"] = cached = max(len(tokens) - counts["decoded"], 0)
        records.count_prompt_tokens(reused=cached, computed=counts["decoded"])
        usage.prompt, usage.cached, usage.generated = len(tokens), cached, 0
        while True:
            usage.generated += not native.llama_vocab_is_eog(vocabulary, token)
            token = steps.send((yield token))


@FIX.around(upstream.completing)
def _complete(proceed: Proceed[Any], llama: Llama, /) -> Iterator[object]:
    """For a program that calls the library. The server's response model drops this field."""
    (counts := _counts_of(context_of(llama)))["cached"] = 0
    with closing(proceed()) as replies:
        for reply in replies:
            if "usage" in reply:
                reply["usage"]["prompt_tokens_details"] = {"cached_tokens": counts["cached"]}
            yield reply
