"""With a draft model, a cache is stored under the tokens that it really holds."""

from fixserve import Fix, record
from fixserve_patches.features.mlx.adapter.cache_shape import counting_layers
from fixserve_patches.features.upstream import Scoped, Wrapped
from fixserve_patches.mlx_lm.adapter.server import serving_alone
from fixserve_patches.mlx_lm.adapter.store import Entry, storing
from fixserve_patches.mlx_lm.adapter.types import ResponseGenerator
from fixserve_patches.mlx_lm.adapter.upstream import caches

ID = "mlx-lm.draft-cache-key"

_has_draft = Scoped[bool]()


def _serve(
    wrapped: Wrapped[None], server: ResponseGenerator, /, *args: object, **kw: object
) -> None:
    with _has_draft.set(server.model_provider.draft_model is not None):
        wrapped(*args, **kw)


def _may_store(entry: Entry) -> bool:
    if not _has_draft.get():
        return True
    if not caches.can_trim_prompt_cache(entry.cache):
        return False  # the two models may have stopped at different tokens
    # Both models have read a true prefix of the tokens, and all but the last are settled.
    layers, count = counting_layers(entry.cache or ()), len(entry.tokens)
    held = min([count - 1, *(layer.offset for layer in layers)])
    if any(layer.offset != count for layer in layers):
        record(ID, "repaired", f"stored a cache under {held} of {count} tokens")
        for layer in layers:
            layer.trim(layer.offset - held)
        entry.tokens = entry.tokens[:held]
    return bool(entry.tokens)


FIX = Fix(
    id=ID,
    symptom="With a draft model, the next turn silently misses a token of the conversation.",
    remedy=(
        "Speculative decoding stops before its last token is read. The cache is stored under "
        "the tokens that both models did read."
    ),
    wraps=(serving_alone(_serve), storing(_may_store)),
)
