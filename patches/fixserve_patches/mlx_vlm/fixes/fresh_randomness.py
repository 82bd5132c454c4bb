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
def _seed_for_ranks(body: dict[str, object]) -> Changes:
    """Give a request a new seed. The coordinator would use the one that it drew at its start."""
    if body.get("seed") is not None:
        return None
    return {"body": {**body, "seed": secrets.randbits(31)}}


@FIX.after(server.reading_settings)
def _drop_default_seed(result: types.GenerationArguments, /, request: object) -> None:
    """Take out the seed of 0 that the request's schema fills in."""
    if "seed" not in getattr(request, "model_fields_set", ("seed",)) and not upstream.has_ranks():
        result.seed = None


@FIX.after(server.making_sampler)
def _draw_new_keys(result: Any, /, args: types.GenerationArguments) -> None:
    """Have the sampler of a request without a seed use a new key for each row and step."""
    if args.seed is not None or upstream.has_ranks():
        return
    sample_with_keys = getattr(result, "sample_target", None)
    if sample_with_keys is None:
        return

    def sample_target(logprobs: Array, *, row_ids: list[int], positions: list[int]) -> object:
        # A key is made of the seed, the row and the position. One sampler serves many requests.
        result.seed = secrets.randbits(32)
        return sample_with_keys(logprobs, row_ids=list(range(len(row_ids))), positions=positions)

    result.sample_target = sample_target
