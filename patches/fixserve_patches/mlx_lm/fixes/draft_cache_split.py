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
    """Upstream cuts the joint cache at the number of the model's layers."""

    @property
    def layers(self) -> range:
        return range(len(new_cache(self.__wrapped__)))


@FIX.before(speculating)
def _speculate(model: Model, draft_model: Model, prompt_cache: Cache | None = None) -> Changes:
    length = len(new_cache(model))
    is_usual = prompt_cache is None or len(prompt_cache) == length + len(new_cache(draft_model))
    return {"model": _OneLayerPerEntry(model)} if is_usual and length != len(model.layers) else None
