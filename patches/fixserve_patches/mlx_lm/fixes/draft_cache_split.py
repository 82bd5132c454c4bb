"""A model and its draft each get their own part of a joint cache."""

from typing import Any

import wrapt

from fixserve import Fix
from fixserve_patches.features.upstream import Wrapped
from fixserve_patches.mlx_lm.adapter.generation import speculating
from fixserve_patches.mlx_lm.adapter.upstream import new_cache

ID = "mlx-lm.draft-cache-split"


class _OneLayerPerEntry(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """Upstream cuts the joint cache at the number of the model's layers."""

    @property
    def layers(self) -> range:
        return range(len(new_cache(self.__wrapped__)))


def _speculate(
    wrapped: Wrapped[object],
    _: None,
    /,
    prompt: object,
    model: Any,
    draft_model: Any,
    *args: object,
    **kw: Any,
) -> object:
    length, cache = len(new_cache(model)), kw.get("prompt_cache")
    is_usual = cache is None or len(cache) == length + len(new_cache(draft_model))
    if is_usual and length != len(model.layers):
        model = _OneLayerPerEntry(model)
    return wrapped(prompt, model, draft_model, *args, **kw)


FIX = Fix(
    id=ID,
    symptom="With a draft, a model whose layers share their KV, like Gemma 4, fails every request.",
    remedy="Splits the joint cache at the number of the model's cache entries.",
    wraps=(speculating(_speculate),),
)
