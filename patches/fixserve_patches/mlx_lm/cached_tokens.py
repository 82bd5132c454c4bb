"""Replies say how many prompt tokens came from the cache."""

import threading
from typing import Any

from fixserve import Fix, Wrap
from fixserve_patches.mlx_lm.upstream import HANDLER, RESPONDER, Wrapped, on_store

ID = "mlx-lm.cached-tokens"

# A request's arguments are the one object that its handler and the generation thread share.
_thread = threading.local()


def _note_arguments(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    _thread.arguments = next((item for item in args if hasattr(item, "sampling")), None)
    return wrapped(*args, **kwargs)


def _fetch(wrapped: Wrapped, _: Any, /, model: Any, tokens: Any) -> Any:
    cache, rest = wrapped(model, tokens)
    if (arguments := getattr(_thread, "arguments", None)) is not None:
        arguments.cached_tokens = len(tokens) - len(rest)
    return cache, rest


def _add_details(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    reply = wrapped(*args, **kwargs)
    if "usage" in reply:
        cached = getattr(getattr(_thread, "arguments", None), "cached_tokens", 0)
        reply["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
    return reply


FIX = Fix(
    id=ID,
    symptom="Replies do not say how much of the prompt was cached.",
    remedy="Adds usage.prompt_tokens_details.cached_tokens, as later releases have it.",
    affects="<0.31",
    wraps=(
        Wrap(f"{RESPONDER}.generate", _note_arguments),
        Wrap(f"{RESPONDER}._tokenize", _note_arguments),
        *on_store("fetch_nearest_cache", _fetch),
        Wrap(f"{HANDLER}.generate_response", _add_details),
        Wrap(f"{HANDLER}.completion_usage_response", _add_details),
    ),
)
