"""Each request in a batch gets the number of top log-probabilities that it asked for."""

from fixserve import Fix
from fixserve_patches.features.mlx.adapter.core import Array, Generated, Sampler
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter.generation import advancing
from fixserve_patches.mlx_lm.adapter.server import listing_top_logprobs, making_sampler
from fixserve_patches.mlx_lm.adapter.types import BatchGenerator, GenerationArguments
from fixserve_patches.mlx_lm.adapter.upstream import ONE_STAGE

ID = "mlx-lm.own-top-logprobs"

# For the rows of the server's latest step, by the id of their log-probabilities.
_wanted: dict[int, tuple[Array, int]] = {}


def _make_sampler(
    wrapped: Wrapped[Sampler], _: None, /, args: GenerationArguments, tokenizer: object
) -> Sampler:
    # Each request gets a sampler of its own, which stays with its row.
    sampler = wrapped(args, tokenizer)
    vars(sampler)["top_logprobs"] = args.top_logprobs
    return sampler


def _next(wrapped: Wrapped[list[Generated]], generator: BatchGenerator, /) -> list[Generated]:
    samplers = {waiting[0]: waiting[4] for waiting in generator.unprocessed_prompts}
    if (batch := generator.active_batch) is not None:
        samplers.update(zip(batch.uids, batch.samplers, strict=True))
    responses = wrapped()
    if own := [row for row in responses if hasattr(samplers.get(row.uid), "top_logprobs")]:
        _wanted.clear()
        _wanted.update({id(r.logprobs): (r.logprobs, samplers[r.uid].top_logprobs) for r in own})
    return responses


def _format(
    wrapped: Wrapped[object], _: None, /, logprobs: Array, top_logprobs: int, tokenizer: object
) -> object:
    return wrapped(logprobs, _wanted.get(id(logprobs), (None, top_logprobs))[1], tokenizer)


FIX = Fix(
    id=ID,
    symptom="Every request in a batch gets the top_logprobs of the one that came last.",
    remedy="Keeps the number with each row.",
    affects=ONE_STAGE,
    wraps=(making_sampler(_make_sampler), advancing(_next), listing_top_logprobs(_format)),
)
