"""The server makes the `n` choices of a request side by side, and sends them in one reply."""

from collections.abc import AsyncIterable, AsyncIterator, Callable

from fixserve import Chunk
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve_patches.gateway.endings import Ending, with_an_ending_for_each_choice, with_ending
from fixserve_patches.llama_server.adapter.prompts import choices_of


def reply_with_endings(
    request: GatewayRequest, call_next: CallNext, new_ending: Callable[[], Ending]
) -> AsyncIterator[Chunk]:
    """Send a chat on, and return its reply with each choice passed through a new ending."""
    return with_endings(request, call_next(request), new_ending)


def with_endings(
    request: GatewayRequest, reply: AsyncIterable[Chunk], new_ending: Callable[[], Ending]
) -> AsyncIterator[Chunk]:
    """Return the reply to a chat, with each choice passed through a new ending."""
    if choices_of(request.body) > 1:
        return with_an_ending_for_each_choice(reply, new_ending)
    return with_ending(reply, new_ending())
