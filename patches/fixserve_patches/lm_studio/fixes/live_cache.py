"""When one request at a time is served, a failed one leaves a damaged cache for the next.

Drops that cache. NaN logits fail their request, in place of becoming text.
"""

import math
from contextlib import closing
from typing import Any

from fixserve import ModuleFix, Proceed
from fixserve_patches.features.mlx.failure import BadTokenError, Failure
from fixserve_patches.lm_studio.adapter import engine

FIX = ModuleFix(__name__, seams=engine.SEQUENTIAL)


@FIX.at(engine.one_at_a_time)
def _generate(proceed: Proceed[Any], /, model_kit: engine.SequentialKit) -> engine.Results:
    try:
        with closing(proceed()) as results:
            for result in results:
                if any(math.isnan(token.logprob) for token in result.tokens):
                    raise BadTokenError(FIX.id, "log-probabilities that are not numbers", None)
                yield result
    except Exception as error:
        failure = Failure.of(error, FIX.id)
        engine.forget_live_cache(model_kit, and_others=failure.corrupt or failure.out_of_memory)
        FIX.record("repaired", f"dropped the cache of a request that raised {failure.kind}")
        raise
