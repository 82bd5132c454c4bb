"""A request is sampled with a neighbour's settings, or from 0.7.12 needs its own batch.

Runs requests in one batch, each with its own sampler.
"""

from typing import Any

from fixserve import Changes, ModuleFix, Proceed
from fixserve_patches.mlx.adapter.core import Processor, Sampler
from fixserve_patches.mlx_vlm.adapter import generation, row_sampler, server, types, upstream
from fixserve_patches.mlx_vlm.state import model_state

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
    """A request's logits processors, which carry its other settings on the way to `insert`."""

    sampler: Sampler
    top_logprobs: int | None


@FIX.after(server.making_processors)
def _attach_settings(
    result: list[Processor], owner: types.ResponseGenerator, /, args: types.GenerationArguments
) -> object:
    if owner.draft_model is not None:
        return None
    processors = _Processors(result)
    processors.sampler = _sampler_for(owner, args)
    processors.top_logprobs = owner.top_logprobs_k if args.logprobs else None
    return processors


def _sampler_for(owner: types.ResponseGenerator, args: types.GenerationArguments) -> Sampler:
    """Return one sampler for all requests with these settings, so that they are sampled at once."""
    samplers = model_state(owner).samplers
    if len(samplers) >= _MAX_KNOWN_SAMPLERS:
        samplers.clear()
    settings = row_sampler.sampling_of(args)
    if settings not in samplers:
        make_sampler = server.sampler_maker(owner)
        samplers[settings] = make_sampler(args) or row_sampler.greedy
    return samplers[settings]


@FIX.before(generation.inserting)
def _insert_with_own_sampler(
    generator: types.BatchGenerator, /, logits_processors: Any = None, resumable: object = None
) -> Changes:
    processors = logits_processors[0] if logits_processors else None
    if resumable or not isinstance(processors, _Processors):
        return None
    if processors.top_logprobs is not None and not generator.compute_logprobs:
        generation.start_logprobs(generator, processors.top_logprobs)
    return {"samplers": [processors.sampler]}


@FIX.around(server.choosing_batch)
def _batch_key(proceed: Proceed[object], owner: types.ResponseGenerator, /, request: Any) -> object:
    """Put requests into one batch, whatever their sampling settings."""
    # A draft, and a reply that can be paused, take their sampler from their batch.
    if owner.draft_model is not None or request.session is not None:
        return proceed()
    return (FIX.id, bool(request.args.logprobs))
