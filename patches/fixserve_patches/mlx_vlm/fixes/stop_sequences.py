"""A stop string of several tokens ends every sequence at its last token alone.

Matches such stop_tokens whole. BatchGenerator.insert takes stop_sequences=, with a list of strings
or of token lists for each prompt.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import BatchStep, Tokenizer, generated_in
from fixserve_patches.mlx_vlm.adapter import generation, upstream
from fixserve_patches.mlx_vlm.adapter.types import BatchGenerator
from fixserve_patches.mlx_vlm.state import batch_state
from fixserve_patches.mlx_vlm.stop_matcher import StopMatcher

FIX = ModuleFix(__name__, links=(upstream.REPORT,), seams=generation.BATCHES)


@FIX.before(generation.making_generator)
def _take_long_stops(
    generator: BatchGenerator, /, processor: Any, stop_tokens: Any = None
) -> Changes:
    """Keep the stops of several tokens from upstream.

    It would make the last token of each an end token, for every user of the tokenizer.
    """
    tokenizer = upstream.tokenizer_of(processor)
    stops = [stop_tokens] if isinstance(stop_tokens, (str, int)) else list(stop_tokens or ())
    long_stops: list[Any] = [stop for stop in stops if _has_several_tokens(stop, tokenizer)]
    batch_state(generator).long_stops = long_stops
    if not long_stops:
        return None
    return {"stop_tokens": [stop for stop in stops if stop not in long_stops]}


def _has_several_tokens(stop: object, tokenizer: Tokenizer) -> bool:
    if isinstance(stop, str):
        return len(tokenizer.encode(" " + stop, add_special_tokens=False)) > 1
    return isinstance(stop, (list, tuple))


@FIX.around(generation.inserting)
def _insert_stops(
    proceed: Proceed[Any], generator: BatchGenerator, /, prompts: Any, *, stop_sequences: Any = None
) -> object:
    stops_of_each = generation.one_each("stop_sequences", stop_sequences, prompts)
    uids = proceed()
    state = batch_state(generator)
    generation.forget_finished(generator, state.stop_matchers)
    for uid, given in zip(uids, stops_of_each, strict=True):
        own = [given] if isinstance(given, str) else given or ()
        stops = [stop for stop in (*own, *state.long_stops) if len(stop)]
        if stops:
            state.stop_matchers[uid] = StopMatcher(stops, generator.tokenizer)
    return uids


@FIX.after(*generation.HANDING_OUT)
def _end_at_stops(result: BatchStep, generator: BatchGenerator, /) -> None:
    """End each sequence whose latest token completes one of its stops."""
    state = batch_state(generator)
    if not state.stop_matchers:
        return
    # One of these methods may call the other, and so hand out the same responses.
    matched = {id(response) for response in state.matched_responses}
    responses = generated_in(result)
    kept = []
    stopped = set()
    for response in responses:
        if response.uid in stopped:  # a draft may bring several tokens at once
            continue
        kept.append(response)
        matcher = state.stop_matchers.get(response.uid)
        if matcher is None or response.token is None or id(response) in matched:
            continue
        if matcher.stops_at(response.token):
            response.finish_reason = "stop"
            stopped.add(response.uid)
            _remove(generator, response.uid)
    state.matched_responses = kept
    responses[:] = kept


def _remove(generator: BatchGenerator, uid: int) -> None:
    """Take a sequence out of the batch. The releases before 0.5 have no method for that."""
    if generation.is_staged(generator):
        generator.remove(uid)
        return
    batch = generator.active_batch
    if batch is None or uid not in batch.uids:
        return
    other_rows = [row for row, other in enumerate(batch.uids) if other != uid]
    if other_rows:
        batch.filter(other_rows)
    else:
        generator.active_batch = None
