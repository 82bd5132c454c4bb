"""Replies without a seed repeat after a seeded request, and after every start.

Gives each a random seed, unless the model was loaded with a seed of its own.
"""

import secrets
from collections.abc import Iterator
from typing import Any

from fixserve import ModuleFix, Proceed
from fixserve_patches.llama_cpp.adapter.upstream import Llama, completing, native, seed_of

FIX = ModuleFix(__name__, seams=(seed_of,))


@FIX.around(completing)
def _complete(proceed: Proceed[Any], llama: Llama, /, seed: int | None = None) -> Iterator[object]:
    """Draw a seed. Upstream derives each from the last, even from the value that means "random"."""
    model_seed = seed_of(llama)
    if model_seed not in (native.LLAMA_DEFAULT_SEED, -1):
        yield from proceed()
        return
    try:
        yield from proceed(seed=secrets.randbits(31) if seed is None else seed)
    finally:
        llama.set_seed(model_seed)
