"""A model that repeats itself goes on until its limit, or the end of the context.

Closes a thought that loops, so that the model answers, and cuts an answer that does so for long.
"""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve_patches.llama_cpp.adapter import upstream
from fixserve_patches.llama_cpp.adapter.markup import end_of, text_of
from fixserve_patches.llama_cpp.adapter.upstream import Llama
from fixserve_patches.llama_cpp.state import current_request, request_state_of
from fixserve_patches.shared.loops.watch import LoopWatch, is_guarded
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts

FIX = ModuleFix(__name__, serving=True, requires=("llama-cpp.thinking-controls",))


@FIX.around(upstream.completing)
def _complete(
    proceed: Proceed[Any], llama: Llama, /, prompt: Any, grammar: object = None
) -> Iterator[object]:
    exchange = current_exchange()
    if exchange is None or not is_guarded(exchange.request.body):
        yield from proceed()
        return
    request = request_state_of(exchange)

    def parts() -> ReplyParts:
        if request.markup is None or grammar is not None:
            return ReplyParts.of(FIX.id, Markup(), "", exchange.request.body)
        return ReplyParts.of(FIX.id, request.markup, end_of(llama, prompt), exchange.request.body)

    request.loop_fix = FIX.id
    request.loop_watch = LoopWatch(FIX.id, partial(text_of, llama), parts)
    with closing(proceed()) as replies:
        for reply in replies:
            if request.has_looped and reply["choices"][0]["finish_reason"]:
                reply["choices"][0]["finish_reason"] = "length"
            yield reply


@FIX.around(upstream.generating)
def _generate(proceed: Proceed[Any], llama: Llama, /) -> object:
    """End a loop with the end token. The server drops the text of a reply that just stops."""
    request = current_request()
    watch = request.loop_watch if request else None
    if request is None or watch is None:
        return proceed()

    def until_a_loop() -> Generator[int, object, None]:
        with closing(proceed()) as steps, suppress(StopIteration):
            token = next(steps)
            while True:
                inserted = yield token
                if watch.ends_with(token):
                    request.has_looped = True
                    yield llama.token_eos()
                    return
                token = steps.send(inserted)

    return until_a_loop()
