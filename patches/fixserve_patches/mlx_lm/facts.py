"""What request hooks may know of the loaded model."""

from typing import Any

from fixserve import ServerFacts
from fixserve_patches.mlx_lm.upstream import caches, mx


def facts_of(provider: Any) -> ServerFacts:
    # A draft model gets the same sampler and biases, so the smaller vocabulary counts.
    models = [model for model in (provider.model, provider.draft_model) if model is not None]
    sizes = [size for model in models if (size := _vocabulary_size(model)) is not None]
    return ServerFacts(
        vocabulary_size=min(sizes, default=None),
        context_size=_configured(provider.model, "max_position_embeddings"),
    )


def _vocabulary_size(model: Any) -> int | None:
    if "_fixserve_vocabulary" not in vars(model):
        try:
            # MLX is lazy: this gives the shape of the logits and computes nothing.
            size = model(mx.array([[0]]), cache=caches.make_prompt_cache(model)).shape[-1]
        except Exception:
            return _configured(model, "vocab_size")
        vars(model)["_fixserve_vocabulary"] = size
    return int(vars(model)["_fixserve_vocabulary"])


def _configured(model: Any, name: str) -> int | None:
    for owner in (getattr(model, "language_model", None), model):
        if isinstance(value := getattr(getattr(owner, "args", None), name, None), int):
            return value
    return None
