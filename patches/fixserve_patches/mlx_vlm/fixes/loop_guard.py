"""A model that repeats itself goes on until its limit, or the end of the context.

Closes a thought that loops, so that the model answers, and cuts an answer that does so for long.
"""

from dataclasses import replace
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve_patches.mlx.markup import PROMPT_END_CHARACTERS, markup_of
from fixserve_patches.mlx_vlm.adapter import server, upstream
from fixserve_patches.mlx_vlm.state import request_state
from fixserve_patches.shared.loops.watch import LoopWatch, is_guarded
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts

FIX = ModuleFix(
    __name__, serving=True, affects=upstream.STAGED, requires=("mlx-vlm.thinking-controls",)
)


@FIX.around(server.submitting)
def _watch(proceed: Proceed[Any], owner: Any, /, prompt: object) -> object:
    exchange = current_exchange()
    if exchange is None or not is_guarded(exchange.request.body):
        return proceed()
    request_state(exchange).loop_fix = FIX.id
    context, items = proceed()

    def parts() -> ReplyParts:
        markup = markup_of(owner.tokenizer, owner.processor)
        prompt_end = str(prompt)[-PROMPT_END_CHARACTERS:]
        return ReplyParts.of(FIX.id, markup, prompt_end, exchange.request.body)

    watch = LoopWatch(FIX.id, owner.tokenizer.decode, parts)
    has_ended = False

    def advance() -> object:
        nonlocal has_ended
        if has_ended:
            raise StopIteration
        item = next(items)
        if item.finish_reason or not server.has_a_token(item) or not watch.ends_with(item.token):
            return item
        has_ended = True
        items.close()
        return replace(item, finish_reason="length")

    return context, server.ReplyItems(items, advance)
