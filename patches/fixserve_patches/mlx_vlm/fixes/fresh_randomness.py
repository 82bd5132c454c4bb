"""A request without a seed is sampled afresh."""

import secrets
from typing import Any

from fixserve import Fix
from fixserve.events import set_note
from fixserve_patches.features.mlx.adapter.core import Array
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_vlm.adapter.server import making_sampler, reading_settings
from fixserve_patches.mlx_vlm.adapter.types import GenerationArguments
from fixserve_patches.mlx_vlm.adapter.upstream import STAGED, has_ranks

ID = "mlx-vlm.fresh-randomness"

_WITH_RANKS = "With several ranks, replies without a seed repeat: all ranks must sample alike."


def _arguments(
    wrapped: Wrapped[GenerationArguments],
    _: None,
    /,
    request: object,
    *args: object,
    **kwargs: object,
) -> object:
    """The request's schema fills in a seed of 0."""
    arguments = wrapped(request, *args, **kwargs)
    if "seed" not in getattr(request, "model_fields_set", ("seed",)) and not has_ranks():
        arguments.seed = None
    return arguments


def _make_sampler(wrapped: Wrapped[Any], _: object, /, args: GenerationArguments) -> object:
    sampler = wrapped(args)
    if has_ranks():
        set_note(ID, _WITH_RANKS)
    elif args.seed is None and hasattr(sampler, "sample_target"):
        keyed = sampler.sample_target

        def sample_target(logprobs: Array, *, row_ids: list[int], positions: list[int]) -> Any:
            """Its key is made of the seed, the row and the position. One sampler serves many."""
            sampler.seed = secrets.randbits(32)
            return keyed(logprobs, row_ids=list(range(len(row_ids))), positions=positions)

        sampler.sample_target = sample_target
    return sampler


FIX = Fix(
    id=ID,
    symptom="Requests without a seed get the same sampled reply every time.",
    remedy="Draws new random keys for every row and step, unless the request gave a seed.",
    affects=STAGED,
    links=("https://github.com/Blaizzy/mlx-vlm/issues/1818",),
    serving=True,
    wraps=(reading_settings(_arguments), making_sampler(_make_sampler)),
)
