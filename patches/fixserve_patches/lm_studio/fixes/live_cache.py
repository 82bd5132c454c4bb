"""When one request at a time is served, a failed one leaves a damaged cache for the next.

Drops that cache. NaN logits fail their request, in place of becoming text. After Metal's watchdog
or a lack of memory a prefill goes on from its last good step, in smaller ones.
"""

import math
from contextlib import closing
from typing import Any

from fixserve import ModuleFix, Proceed
from fixserve_patches.lm_studio.adapter import engine
from fixserve_patches.mlx.failure import BadTokenError, Failure
from fixserve_patches.mlx.prefill import PrefillOwner, in_safe_steps, prefill_owner
from fixserve_patches.mlx.recovery import Kind

FIX = ModuleFix(__name__, seams=engine.SEQUENTIAL)


class _History(PrefillOwner):
    """The caches of earlier requests, which make room when memory runs out."""

    def __init__(self, wrapper: engine.CacheWrapper) -> None:
        self._wrapper = wrapper

    def make_room(self, *, keep_own: bool) -> None:
        engine.make_room_in_sequential(self._wrapper, keep_own=keep_own)


@FIX.around(engine.prefilling_alone)
def _prefill(proceed: Proceed[None], wrapper: engine.CacheWrapper, /, model: object) -> None:
    with prefill_owner.set(_History(wrapper)):
        proceed(model=in_safe_steps(model, FIX.id))


@FIX.around(engine.one_at_a_time)
def _generate(proceed: Proceed[Any], /, model_kit: engine.SequentialKit) -> engine.Results:
    try:
        with closing(proceed()) as results:
            for result in results:
                if any(math.isnan(token.logprob) for token in result.tokens):
                    raise BadTokenError(FIX.id, "log-probabilities that are not numbers", None)
                yield result
    except Exception as error:
        failure = Failure.of(error, FIX.id)
        if (wrapper := model_kit.cache_wrapper) is not None:
            if failure.kind is Kind.OUT_OF_MEMORY:
                engine.make_room_in_sequential(wrapper, keep_own=True)
            engine.forget_live_cache(wrapper, and_others=failure.kind is Kind.CORRUPT)
        FIX.record("repaired", f"dropped the cache of a request after a {failure.cause}")
        raise
