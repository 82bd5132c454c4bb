"""A stop string of several tokens ends every sequence at its last token alone.

Matches such stop_tokens whole. BatchGenerator.insert takes stop_sequences=, with a list of strings
or of token lists for each prompt.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from fixserve import Changes, ModuleFix, Proceed, attached
from fixserve_patches.mlx.adapter.core import BatchStep, Tokenizer, generated_in
from fixserve_patches.mlx_vlm.adapter import generation, upstream
from fixserve_patches.mlx_vlm.adapter.types import BatchGenerator

FIX = ModuleFix(__name__, links=(upstream.REPORT,), seams=generation.BATCHES)


class _Matcher:
    """A stop is a string or a list of token ids. Only the output is searched."""

    def __init__(self, stops: Sequence[Any], tokenizer: Tokenizer) -> None:
        self._texts = [stop for stop in stops if isinstance(stop, str)]
        self._ids = [list(map(int, stop)) for stop in stops if not isinstance(stop, str)]
        self._tokenizer = tokenizer
        # No token is shorter than a byte. One more, since the first may lose its space.
        longest = max(map(len, (*self._ids, *(text.encode() for text in self._texts))))
        self._tail: deque[int] = deque(maxlen=longest + 1)

    def ends_with(self, token: int) -> bool:
        self._tail.append(token)
        tail = list(self._tail)
        text = self._tokenizer.decode(tail) if self._texts else ""
        has_ids = any(tail[-len(stop) :] == stop for stop in self._ids)
        return has_ids or any(stop in text for stop in self._texts)


def _matchers(generator: BatchGenerator) -> dict[int, _Matcher]:
    return attached(generator, "matchers", dict)


@FIX.before(generation.making_generator)
def _new_generator(owner: BatchGenerator, /, processor: Any, stop_tokens: Any = None) -> Changes:
    """Upstream would make the last token of each an end token, for every user of the tokenizer."""
    tokenizer = getattr(processor, "tokenizer", processor)
    stops = [stop_tokens] if isinstance(stop_tokens, (str, int)) else list(stop_tokens or ())

    def is_long(stop: object) -> bool:
        if isinstance(stop, str):
            return len(tokenizer.encode(" " + stop, add_special_tokens=False)) > 1
        return isinstance(stop, (list, tuple))

    vars(owner)["fixserve_stops"] = long = [stop for stop in stops if is_long(stop)]
    return {"stop_tokens": [stop for stop in stops if stop not in long]} if long else None


@FIX.around(generation.inserting)
def _insert(
    proceed: Proceed[Any], generator: BatchGenerator, /, prompts: Any, *, stop_sequences: Any = None
) -> object:
    own = generation.one_each("stop_sequences", stop_sequences, prompts)
    uids = proceed()
    generation.forget_finished(generator, matchers := _matchers(generator))
    for uid, stops in zip(uids, own, strict=True):
        stops = [stops] if isinstance(stops, str) else stops or ()
        if wanted := [s for s in (*stops, *vars(generator).get("fixserve_stops", ())) if len(s)]:
            matchers[uid] = _Matcher(wanted, generator.tokenizer)
    return uids


@FIX.after(*generation.HANDING_OUT)
def _step(result: BatchStep, generator: BatchGenerator, /) -> None:
    if not (matchers := _matchers(generator)):
        return
    responses, kept, stopped = generated_in(result), [], set()
    for response in responses:
        if response.uid in stopped:  # a draft may bring several tokens at once
            continue
        kept.append(response)
        matcher = None if vars(response).get("fixserve_seen") else matchers.get(response.uid)
        vars(response)["fixserve_seen"] = True
        if matcher and response.token is not None and matcher.ends_with(response.token):
            response.finish_reason = "stop"
            stopped.add(response.uid)
            _remove(generator, response.uid)
    responses[:] = kept


def _remove(generator: BatchGenerator, uid: int) -> None:
    if generation.is_staged(generator):
        generator.remove(uid)
    elif (batch := generator.active_batch) is not None and uid in batch.uids:
        if others := [row for row, other in enumerate(batch.uids) if other != uid]:
            batch.filter(others)
        else:
            generator.active_batch = None
