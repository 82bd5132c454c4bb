"""A stop string ends a reply only if the model spells it with the tokens that it has alone.

Ends the reply before the first stop string in its text, however that was spelt.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy

from fixserve import ModuleFix
from fixserve_patches.mlx_lm.adapter import server, types
from fixserve_patches.shared.stop_strings import possible_start

FIX = ModuleFix(__name__)


@FIX.after(server.submitting)
def _watch_for_stops(
    result: types.Submitted, /, generation_args: types.GenerationArguments
) -> types.Submitted | None:
    stops = [stop for stop in generation_args.stop_words if stop]
    if not stops:
        return None
    context, responses = result
    return context, _until_a_stop(context, responses, stops)


def _until_a_stop(
    context: types.GenerationContext, responses: Iterator[types.Response], stops: list[str]
) -> Iterator[types.Response]:
    """Yield the responses up to the first stop string, and hold back those that may start one.

    A stop that the server finds itself is left to it.
    """
    held: deque[types.Response] = deque()
    for response in responses:
        held.append(response)
        text = "".join(each.text for each in held)
        if _server_finds_a_stop(context, held):
            safe_length = len(text)
        elif starts := [text.index(stop) for stop in stops if stop in text]:
            yield from _cut(held, min(starts), responses)
            context.stop()
            return
        else:
            safe_length = possible_start(text, *stops)
        while held and len(held[0].text) <= safe_length:
            safe_length -= len(held[0].text)
            yield held.popleft()
    yield from held


def _server_finds_a_stop(context: types.GenerationContext, held: Sequence[types.Response]) -> bool:
    """Return whether the server itself ends the reply at the last of these responses."""
    if held[-1].finish_reason == "stop":
        return True
    # Older releases match these later, in the handler.
    stop_sequences = getattr(context, "stop_token_sequences", ())
    tokens = [response.token for response in held]
    return any(tokens[-len(sequence) :] == sequence for sequence in stop_sequences)


def _cut(
    held: Sequence[types.Response], length: int, rest: Iterator[types.Response]
) -> list[types.Response]:
    """Return copies of the responses that end the reply after `length` characters."""
    kept = [copy(response) for response in held]
    for response in kept:
        response.text = response.text[:length]
        response.finish_reason = None
        length -= len(response.text)
    if kept[-1].text:  # the server drops the text of the token that ends a reply
        kept.append(copy(next(rest, kept[-1])))
    kept[-1].text = ""
    kept[-1].finish_reason = "stop"
    return kept
