"""With a draft model, the next turn silently misses a token of the conversation.

Speculative decoding stops before its last token is read. The cache is stored under the tokens that
both models did read.
"""

from fixserve import ModuleFix, Proceed, Scoped
from fixserve_patches.mlx.adapter.cache_shape import counting_layers
from fixserve_patches.mlx_lm.adapter import store, types, upstream
from fixserve_patches.mlx_lm.adapter.server import serving_alone

FIX = ModuleFix(__name__)

_has_draft = Scoped[bool]()


@FIX.around(serving_alone)
def _note_draft(proceed: Proceed[None], server: types.ResponseGenerator, /) -> None:
    with _has_draft.set(server.model_provider.draft_model is not None):
        proceed()


@FIX.at(store.checking)
def _shorten_key(entry: store.Entry) -> bool:
    """Cut an entry to the tokens that both models have read. Return whether it can be kept."""
    if not _has_draft.get():
        return True
    if not upstream.caches.can_trim_prompt_cache(entry.cache):
        return False  # the two models may have stopped at different tokens
    # Both models have read a true prefix of the tokens, and all but the last are settled.
    layers = counting_layers(entry.cache or ())
    count = len(entry.tokens)
    held = min([count - 1, *(layer.offset for layer in layers)])
    if any(layer.offset != count for layer in layers):
        FIX.record("repaired", f"stored a cache under {held} of {count} tokens")
        for layer in layers:
            layer.trim(layer.offset - held)
        entry.tokens = entry.tokens[:held]
    return bool(entry.tokens)
