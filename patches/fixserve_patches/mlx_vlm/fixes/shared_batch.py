"""The server runs all requests in one batch, each with its own sampling settings."""

from typing import Any

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.core import Processor, Sampler
from fixserve_patches.features.upstream import Wrapped, attached
from fixserve_patches.mlx_vlm.adapter import generation, server
from fixserve_patches.mlx_vlm.adapter.row_sampler import greedy
from fixserve_patches.mlx_vlm.adapter.types import (
    BatchGenerator,
    GenerationArguments,
    ResponseGenerator,
)
from fixserve_patches.mlx_vlm.adapter.upstream import REPORT, STAGED

ID = "mlx-vlm.shared-batch"

_SETTINGS = ("temperature", "top_p", "top_k", "seed", "top_n_sigma", "p_less", "typical_p")
_MAX_KNOWN_SAMPLERS = 256


class _Processors(list[Processor]):
    """The server hands this list to `insert`, so it can bring the request's other settings."""

    sampler: Sampler
    top_logprobs: int | None


def _make_processors(
    wrapped: Wrapped[Any],
    owner: ResponseGenerator,
    /,
    args: GenerationArguments,
    *more: object,
    **kw: object,
) -> object:
    if owner.draft_model is not None:
        return wrapped(args, *more, **kw)
    processors = _Processors(wrapped(args, *more, **kw))
    # Requests with the same settings get the same sampler, and so are sampled in one call.
    known = attached(owner, "samplers", dict[object, Sampler])
    if len(known) >= _MAX_KNOWN_SAMPLERS:
        known.clear()
    if (key := tuple(getattr(args, name, None) for name in _SETTINGS)) not in known:
        known[key] = server.make_sampler(owner, args) or greedy
    processors.sampler = known[key]
    processors.top_logprobs = owner.top_logprobs_k if args.logprobs else None
    return processors


def _insert(
    wrapped: Wrapped[object], generator: BatchGenerator, /, *args: object, **kwargs: Any
) -> object:
    processors = (kwargs.get("logits_processors") or [None])[0]
    if isinstance(processors, _Processors) and not kwargs.get("resumable"):
        kwargs["samplers"] = [processors.sampler]
        if processors.top_logprobs is not None and not generator.compute_logprobs:
            generation.start_logprobs(generator, processors.top_logprobs)
    return wrapped(*args, **kwargs)


def _batch_key(wrapped: Wrapped[object], owner: ResponseGenerator, /, request: Any) -> object:
    # A draft, and a reply that can be paused, take their sampler from their batch.
    if owner.draft_model is not None or request.session is not None:
        return wrapped(request)
    return (ID, bool(request.args.logprobs))


FIX = Fix(
    id=ID,
    symptom="A request is sampled with a neighbour's settings, or from 0.7.12 needs its own batch.",
    remedy="Runs requests in one batch, each with its own sampler.",
    affects=STAGED,
    links=(REPORT,),
    requires=("mlx-vlm.sequence-settings",),
    serving=True,
    seams=(server.SAMPLERS, *generation.LOGPROBS),
    wraps=(
        server.making_processors(_make_processors),
        generation.inserting(_insert),
        server.choosing_batch(_batch_key),
    ),
)
