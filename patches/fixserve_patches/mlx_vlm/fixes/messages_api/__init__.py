"""/v1/messages is missing, or drops documents and puts a user's text before the tool's result.

The gateway serves it and its count_tokens from chat completions.
"""

from dataclasses import replace
from typing import Any

from fixserve import ModuleFix, Proceed, current_exchange
from fixserve_patches.mlx.adapter.core import Array
from fixserve_patches.mlx.leading_space import leading_space
from fixserve_patches.mlx_vlm.adapter import generation, server, upstream
from fixserve_patches.mlx_vlm.adapter.answer_stops import answer_stops
from fixserve_patches.shared.messages_extras import COUNT_ONLY, CountedError

FIX = ModuleFix(
    __name__, serving=True, layers=(f"{__name__}.layer:MlxVlmMessages",), seams=server.EMPTY_REPLY
)


@FIX.before(server.checking_size)
def _count(prompt_tokens: int) -> None:
    exchange = current_exchange()
    if exchange is None:
        return
    exchange.usage.prompt = prompt_tokens
    if exchange.request.body.get(COUNT_ONLY):
        with server.noting_errors(exchange):
            raise CountedError(prompt_tokens)


@FIX.around(server.submitting)
def _end_a_count_quietly(proceed: Proceed[Any], /) -> object:
    """Keep a count out of the server's own failures. The exchange already holds its answer."""
    try:
        return proceed()
    except CountedError:
        return server.empty_reply()


@FIX.before(generation.generating, versions=upstream.ONE_STAGE)
def _count_without_batch(input_ids: Array) -> None:
    _count(input_ids.size)


@FIX.after(server.submitting)
def _end_at_a_stop_sequence(result: tuple[object, Any], /) -> object:
    """End a stream with its next token, once its answer has reached a stop sequence."""
    stops = answer_stops(current_exchange())
    if stops is None:
        return None
    context, items = result
    has_ended = False

    def advance() -> object:
        nonlocal has_ended
        if has_ended:
            raise StopIteration
        item = next(items)
        if stops.buffer.stopped:
            has_ended = True
            items.close()
            return replace(item, text="", finish_reason="stop")
        return item

    return context, server.ReplyItems(items, advance)


@FIX.after(server.submitting)
def _keep_first_tokens(result: tuple[object, Any], owner: Any, /) -> object:
    """Keep the start of a reply that goes on from a prefill."""
    editor = leading_space(current_exchange())
    if editor is None:
        return None
    context, items = result

    def advance() -> object:
        item = next(items)
        if server.has_a_token(item):
            editor.note_token(owner.tokenizer, item.token)
        return item

    return context, server.ReplyItems(items, advance)
