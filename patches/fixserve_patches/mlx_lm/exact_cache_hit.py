"""A prompt that is cached to its last token still gets an answer."""

import threading
from typing import Any

from fixserve import Fix, Wrap, record
from fixserve_patches.mlx_lm.upstream import RESPONDER, Wrapped, caches, issue, on_store

ID = "mlx-lm.exact-cache-hit"

# Other users of the store may rely on an exact hit, so only the server's lookups change.
_serving = threading.local()


def _tokenize(wrapped: Wrapped, responder: Any, /, *args: Any, **kwargs: Any) -> Any:
    _serving.store = id(responder.prompt_cache)
    return wrapped(*args, **kwargs)


def _fetch(wrapped: Wrapped, store: Any, /, model: Any, tokens: Any) -> Any:
    cache, rest = wrapped(model, tokens)
    if len(rest) or cache is None or getattr(_serving, "store", None) != id(store):
        return cache, rest
    record(ID, "repaired", "stepped back from an exact hit, to leave a token to run")
    if caches.trim_prompt_cache(cache, 1) == 1:
        return cache, tokens[-1:]
    cache, rest = wrapped(model, tokens[:-1]) if len(tokens) > 1 else (None, [])
    return cache, rest + tokens[-1:]


FIX = Fix(
    id=ID,
    symptom="A prompt equal to an earlier prompt plus its output ends the server.",
    remedy="Runs the last token again, from the nearest state that comes before it.",
    links=(issue(1215),),
    wraps=(Wrap(f"{RESPONDER}._tokenize", _tokenize), *on_store("fetch_nearest_cache", _fetch)),
)
