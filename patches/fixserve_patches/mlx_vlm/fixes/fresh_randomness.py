"""Requests without a seed get the same sampled reply every time.

Draws new random keys for every row and step, unless the request gave a seed. Several ranks must
sample alike, so their coordinator gives each request a new seed.
"""

import secrets
from typing import Any

from fixserve import Changes, ModuleFix
from fixserve_patches.mlx.adapter.core import Array
from fixserve_patches.mlx_vlm.adapter import server, types, upstream

FIX = ModuleFix(__name__, affects=upstream.STAGED, links=(f"{upstream.ISSUES}/1818",), serving=True)


@FIX.before(server.relaying)
def _relay(body: dict[str, object]) -> Changes:
    """The coordinator would give every such request the one seed that it drew at its start."""
    return {"body": {**body, "seed": secrets.randbits(31)}} if body.get("seed") is None else None


@FIX.after(server.reading_settings)
def _arguments(result: types.GenerationArguments, /, request: object) -> None:
    """The request's schema fills in a seed of 0."""
    if "seed" not in getattr(request, "model_fields_set", ("seed",)) and not upstream.has_ranks():
        result.seed = None


@FIX.after(server.making_sampler)
def _make_sampler(result: Any, /, args: types.GenerationArguments) -> None:
    if (
        args.seed is None
        and not upstream.has_ranks()
        and (keyed := getattr(result, "sample_target", None))
    ):

        def sample_target(logprobs: Array, *, row_ids: list[int], positions: list[int]) -> object:
            """Its key is made of the seed, the row and the position. One sampler serves many."""
            result.seed = secrets.randbits(32)
            return keyed(logprobs, row_ids=list(range(len(row_ids))), positions=positions)

        result.sample_target = sample_target
