"""A request without a seed is sampled afresh, unless the model was given one."""

import secrets
from collections.abc import Iterator
from typing import Any

from fixserve import Fix
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.llama_cpp.adapter.upstream import SEED, Llama, completing, native, seed_of

ID = "llama-cpp.fresh-randomness"


def _complete(
    wrapped: Wrapped[Any], llama: Llama, /, *args: object, **kwargs: object
) -> Iterator[object]:
    """Upstream derives each seed from the one before, also from the value that means "random"."""
    own = seed_of(llama)
    if own not in (native.LLAMA_DEFAULT_SEED, -1):
        yield from wrapped(*args, **kwargs)
        return
    if kwargs.get("seed") is None:
        kwargs["seed"] = secrets.randbits(31)
    try:
        yield from wrapped(*args, **kwargs)
    finally:
        llama.set_seed(own)


FIX = Fix(
    id=ID,
    symptom="Replies without a seed repeat after a seeded request, and after every start.",
    remedy="Gives each a random seed, unless the model was loaded with a seed of its own.",
    seams=(SEED,),
    wraps=(completing(_complete),),
)
