"""A request without a seed is sampled afresh."""

import secrets
from typing import Any

from fixserve import Fix, Wrap
from fixserve.events import set_note
from fixserve_patches.mlx_vlm.upstream import RESPONDER, SERVER, STAGED, Wrapped, has_ranks

ID = "mlx-vlm.fresh-randomness"

_WITH_RANKS = "With several ranks, replies without a seed repeat: all ranks must sample alike."


def _arguments(wrapped: Wrapped, _: None, /, request: Any, *args: Any, **kwargs: Any) -> Any:
    """The request's schema fills in a seed of 0."""
    arguments = wrapped(request, *args, **kwargs)
    if "seed" not in getattr(request, "model_fields_set", ("seed",)) and not has_ranks():
        arguments.seed = None
    return arguments


def _make_sampler(wrapped: Wrapped, _: Any, /, args: Any) -> Any:
    sampler = wrapped(args)
    if has_ranks():
        set_note(ID, _WITH_RANKS)
    elif args.seed is None and hasattr(sampler, "sample_target"):
        keyed = sampler.sample_target

        def sample_target(logprobs: Any, *, row_ids: list[int], positions: list[int]) -> Any:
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
    wraps=(
        Wrap(
            f"{SERVER}.request_normalization:_build_gen_args", _arguments, parameters=("request",)
        ),
        Wrap(f"{RESPONDER}._make_sampler", _make_sampler, parameters=("args",)),
    ),
)
