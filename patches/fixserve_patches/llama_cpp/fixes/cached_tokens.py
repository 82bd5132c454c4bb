"""Replies do not say how much of the prompt was cached.

Adds usage.prompt_tokens_details.cached_tokens, counted at llama_decode, and ends a stream with its
usage when stream_options asks for that.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from fixserve import ModuleFix, Proceed, attached, current_exchange, progress, records
from fixserve.journal.facts import prints_date
from fixserve.journal.reporting import report, working_on
from fixserve.protocol.events import Usage
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.markup import source_of
from fixserve_patches.llama_cpp.adapter.upstream import Context, Llama, context_of, model_of, native
from fixserve_patches.llama_cpp.state import loaded_model_of
from fixserve_patches.shared.cached_tokens import report_cached_tokens
from fixserve_patches.shared.checkpoints.tokens import pack
from fixserve_patches.shared.recent_prompts import loss_among, report_prompt

FIX = ModuleFix(__name__, reply_hooks=(report_cached_tokens,), seams=(context_of, model_of))


@dataclass
class _Prefill:
    """The counts of the latest prompt that a context has read."""

    computed: int = 0
    cached: int = 0
    is_running: bool = False
    # A handler for images reads all of its prompt itself, before it generates.
    is_done_by_the_handler: bool = False


def _prefill_of(context: Context) -> _Prefill:
    """Return a context's counts. They are kept there, as a decode does not know its `Llama`."""
    return attached(context, "prefill", _Prefill)


@FIX.after(upstream.decoding)
def _decode(result: None, context: Context, /, batch: Any) -> None:
    progress.count_step()
    prefill = _prefill_of(context)
    if prefill.is_running:
        size = batch.batch.n_tokens
        prefill.computed += size
        report(computed=size, read=batch.batch.pos[size - 1] + 1)


@FIX.before(upstream.chatting)
def _chat(llama: Llama, /) -> None:
    _prefill_of(context_of(llama)).is_done_by_the_handler = upstream.sees_images(llama)


@FIX.around(upstream.generating)
def _generate(
    proceed: Proceed[Any], llama: Llama, /, tokens: Sequence[int]
) -> Generator[int, object, None]:
    """Count what the model really read before its first token, and what it generates."""
    exchange = current_exchange()
    usage = exchange.usage if exchange else Usage()
    request_number = working_on.get()
    ends_a_reply = native.llama_vocab_is_eog
    vocabulary = model_of(llama).vocab

    prefill = _prefill_of(context_of(llama))
    is_done_by_the_handler = prefill.is_done_by_the_handler
    prefill.is_done_by_the_handler = False
    prefill.computed = 0
    prefill.is_running = True
    _report_start(llama, pack(tokens))

    with closing(proceed()) as steps, suppress(StopIteration):
        token = next(steps)
        prefill.is_running = False
        report(first_token=time.time(), computed=0)
        if is_done_by_the_handler:
            prefill.computed = len(tokens)
        prefill.cached = max(len(tokens) - prefill.computed, 0)
        records.count_prompt_tokens(reused=prefill.cached, computed=prefill.computed)
        usage.prompt = len(tokens)
        usage.cached = prefill.cached
        usage.generated = 0
        try:
            while True:
                if not ends_a_reply(vocabulary, token):
                    usage.generated += 1
                inserted = yield token
                token = steps.send(inserted)
        finally:
            report(request_number, generated=usage.generated)


def _report_start(llama: Llama, prompt: bytes) -> None:
    shared = report_prompt(prompt)
    report(began=time.time(), model=llama.model_path, prints_date=prints_date(source_of(llama)))
    # An empty context says nothing of where its prompt has gone.
    if shared and llama.n_tokens:
        store = loaded_model_of(llama).checkpoint_store
        held = [upstream.packed_tokens(llama), *(store.tokens if store else ())]
        loss = loss_among(held, prompt, shared)
        if loss == "evicted" or store is not None:
            report(loss=loss)


@FIX.around(upstream.completing)
def _complete(proceed: Proceed[Any], llama: Llama, /) -> Iterator[object]:
    """Add the count for a program that calls the library. The server's response model drops it."""
    prefill = _prefill_of(context_of(llama))
    prefill.cached = 0
    with closing(proceed()) as replies:
        for reply in replies:
            if "usage" in reply:
                reply["usage"]["prompt_tokens_details"] = {"cached_tokens": prefill.cached}
            yield reply
