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
def _submit(result: types.Submitted, /, generation_args: types.GenerationArguments) -> object:
    stops = [stop for stop in generation_args.stop_words if stop]
    # Older releases match these later, in the handler.
    spelt = getattr(result[0], "stop_token_sequences", ())
    return (result[0], _until_a_stop(result, stops, spelt)) if stops else None


def _until_a_stop(
    submitted: types.Submitted, stops: list[str], spelt: Sequence[list[int]]
) -> Iterator[types.Response]:
    """Tokens wait while they may start a stop. What the server finds itself is left to it."""
    (context, responses), held = submitted, deque[types.Response]()
    for response in responses:
        held.append(response)
        text, tokens = "".join(each.text for each in held), [each.token for each in held]
        is_found = response.finish_reason == "stop" or any(tokens[-len(s) :] == s for s in spelt)
        if not is_found and (starts := [text.index(stop) for stop in stops if stop in text]):
            yield from _cut(held, min(starts), responses)
            context.stop()
            return
        safe = len(text) if is_found else possible_start(text, *stops)
        while held and len(held[0].text) <= safe:
            safe -= len(held[0].text)
            yield held.popleft()
    yield from held


def _cut(
    held: Sequence[types.Response], length: int, rest: Iterator[types.Response]
) -> list[types.Response]:
    kept = [*map(copy, held)]
    for response in kept:
        response.text, response.finish_reason = response.text[:length], None
        length -= len(response.text)
    if kept[-1].text:  # the server drops the text of the token that ends a reply
        kept.append(copy(next(rest, kept[-1])))
    kept[-1].text, kept[-1].finish_reason = "", "stop"
    return kept
