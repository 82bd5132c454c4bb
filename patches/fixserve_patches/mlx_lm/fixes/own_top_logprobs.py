"""Every request in a batch gets the top_logprobs of the one that came last.

Keeps the number with each row.
"""

from fixserve import Changes, ModuleFix, Proceed
from fixserve_patches.features.mlx.adapter.core import Array, Generated, Sampler
from fixserve_patches.mlx_lm.adapter import generation, server, types, upstream

FIX = ModuleFix(__name__, affects=upstream.ONE_STAGE)

# For the rows of the server's latest step, by the id of their log-probabilities.
_wanted: dict[int, tuple[Array, int]] = {}


@FIX.at(server.making_sampler)
def _make_sampler(result: Sampler, /, args: types.GenerationArguments) -> None:
    # Each request gets a sampler of its own, which stays with its row.
    vars(result)["top_logprobs"] = args.top_logprobs


@FIX.at(generation.advancing)
def _next(proceed: Proceed[list[Generated]], generator: types.BatchGenerator, /) -> list[Generated]:
    samplers = {waiting[0]: waiting[4] for waiting in generator.unprocessed_prompts}
    if (batch := generator.active_batch) is not None:
        samplers.update(zip(batch.uids, batch.samplers, strict=True))
    responses = proceed()
    if own := [row for row in responses if hasattr(samplers.get(row.uid), "top_logprobs")]:
        _wanted.clear()
        _wanted.update({id(r.logprobs): (r.logprobs, samplers[r.uid].top_logprobs) for r in own})
    return responses


@FIX.at(server.listing_top_logprobs, versions=upstream.ONE_STAGE)
def _format(logprobs: Array, top_logprobs: int) -> Changes:
    return {"top_logprobs": _wanted.get(id(logprobs), (None, top_logprobs))[1]}
