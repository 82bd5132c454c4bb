"""A model and its draft each get their own part of a joint cache."""

from typing import Any

import wrapt

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm.upstream import GENERATE, Wrapped, cache_length

ID = "mlx-lm.draft-cache-split"


class _OneLayerPerEntry(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """Upstream cuts the joint cache at the number of the model's layers."""

    @property
    def layers(self) -> range:
        return range(cache_length(self.__wrapped__))


def _speculate(
    wrapped: Wrapped, _: None, /, prompt: Any, model: Any, draft_model: Any, *args: Any, **kw: Any
) -> Any:
    length, cache = cache_length(model), kw.get("prompt_cache")
    is_usual = cache is None or len(cache) == length + cache_length(draft_model)
    if is_usual and length != len(model.layers):
        model = _OneLayerPerEntry(model)
    return wrapped(prompt, model, draft_model, *args, **kw)


FIX = Fix(
    id=ID,
    symptom="With a draft, a model whose layers share their KV, like Gemma 4, fails every request.",
    remedy="Splits the joint cache at the number of the model's cache entries.",
    wraps=(
        Wrap(
            f"{GENERATE}:speculative_generate_step",
            _speculate,
            parameters=("prompt", "model", "draft_model", "prompt_cache"),
        ),
    ),
)
