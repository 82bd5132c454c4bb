"""With a draft model, a cache is stored under the tokens that it really holds."""

import threading
from typing import Any

from fixserve import Fix, Wrap, record
from fixserve_patches.mlx_lm.upstream import RESPONDER, Wrapped, caches, on_store
from fixserve_patches.mlx_shared.cache_shape import counting_layers

ID = "mlx-lm.draft-cache-key"

_serving = threading.local()


def _serve_single(wrapped: Wrapped, responder: Any, /, *args: Any, **kwargs: Any) -> Any:
    _serving.drafted = responder.model_provider.draft_model is not None
    try:
        return wrapped(*args, **kwargs)
    finally:
        _serving.drafted = False


def _store(
    wrapped: Wrapped, _: Any, /, model: Any, tokens: Any, prompt_cache: Any, *args: Any, **kw: Any
) -> None:
    if getattr(_serving, "drafted", False):
        if not caches.can_trim_prompt_cache(prompt_cache):
            return  # the two models may have stopped at different tokens
        # Both models have read a true prefix of the tokens, and all but the last are settled.
        layers = counting_layers(prompt_cache)
        held = min([len(tokens) - 1, *(layer.offset for layer in layers)])
        if any(layer.offset != len(tokens) for layer in layers):
            record(ID, "repaired", f"stored a cache under {held} of {len(tokens)} tokens")
            for layer in layers:
                layer.trim(layer.offset - held)
            tokens = tokens[:held]
        if not tokens:
            return
    wrapped(model, tokens, prompt_cache, *args, **kw)


FIX = Fix(
    id=ID,
    symptom="With a draft model, the next turn silently misses a token of the conversation.",
    remedy=(
        "Speculative decoding stops before its last token is read. The cache is stored under "
        "the tokens that both models did read."
    ),
    wraps=(Wrap(f"{RESPONDER}._serve_single", _serve_single), *on_store("insert_cache", _store)),
)
