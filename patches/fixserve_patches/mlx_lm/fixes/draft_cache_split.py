"""With a draft, a model whose layers share their KV, like Gemma 4, fails every request.

Splits the joint cache at the number of the model's cache entries.
"""

import wrapt

from fixserve import Changes, ModuleFix
from fixserve_patches.mlx.adapter.core import Cache, Model
from fixserve_patches.mlx_lm.adapter.generation import speculating
from fixserve_patches.mlx_lm.adapter.upstream import new_cache

FIX = ModuleFix(__name__)


class _OneLayerPerEntry(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """A model that claims as many layers as its cache has entries.

    Upstream cuts the joint cache at the number of the model's layers.
    """

    @property
    def layers(self) -> range:
        return range(len(new_cache(self.__wrapped__)))


@FIX.before(speculating)
def _move_the_split(model: Model, draft_model: Model, prompt_cache: Cache | None = None) -> Changes:
    entries = len(new_cache(model))
    if prompt_cache is not None and len(prompt_cache) != entries + len(new_cache(draft_model)):
        return None  # the caller has built its cache in another way
    if entries == len(model.layers):
        return None
    return {"model": _OneLayerPerEntry(model)}
