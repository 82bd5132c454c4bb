"""A request is sampled with a neighbour's settings, or from 0.7.12 needs its own batch.

Runs requests in one batch, each with its own sampler.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Proceed, attached
from fixserve_patches.mlx.adapter.core import Processor, Sampler
from fixserve_patches.mlx_vlm.adapter import generation, row_sampler, server, types, upstream

FIX = ModuleFix(
    __name__,
    affects=upstream.STAGED,
    links=(upstream.REPORT,),
    requires=("mlx-vlm.sequence-settings",),
    serving=True,
    seams=(server.sampler_maker, *generation.LOGPROBS),
)

_MAX_KNOWN_SAMPLERS = 256


class _Processors(list[Processor]):
    """The server hands this list to `insert`, so it can bring the request's other settings."""

    sampler: Sampler
    top_logprobs: int | None


@FIX.after(server.making_processors)
def _make_processors(
    result: list[Processor], owner: types.ResponseGenerator, /, args: types.GenerationArguments
) -> object:
    if owner.draft_model is not None:
        return None
    processors = _Processors(result)
    # Requests with the same settings get the same sampler, and so are sampled in one call.
    known = attached(owner, "samplers", dict[object, Sampler])
    if len(known) >= _MAX_KNOWN_SAMPLERS:
        known.clear()
    if (key := row_sampler.sampling_of(args)) not in known:
        known[key] = server.sampler_maker(owner)(args) or row_sampler.greedy
    processors.sampler = known[key]
    processors.top_logprobs = owner.top_logprobs_k if args.logprobs else None
    return processors


@FIX.before(generation.inserting)
def _insert(
    generator: types.BatchGenerator, /, logits_processors: Any = None, resumable: object = None
) -> Changes:
    processors = (logits_processors or [None])[0]
    if resumable or not isinstance(processors, _Processors):
        return None
    if processors.top_logprobs is not None and not generator.compute_logprobs:
        generation.start_logprobs(generator, processors.top_logprobs)
    return {"samplers": [processors.sampler]}


@FIX.around(server.choosing_batch)
def _batch_key(proceed: Proceed[object], owner: types.ResponseGenerator, /, request: Any) -> object:
    # A draft, and a reply that can be paused, take their sampler from their batch.
    if owner.draft_model is not None or request.session is not None:
        return proceed()
    return (FIX.id, bool(request.args.logprobs))
