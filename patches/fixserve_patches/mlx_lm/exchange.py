"""Connects the server to the host: request hooks, errors in OpenAI's shape, and status routes."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fixserve import ApiError, Request, ServerFacts, Wrap, activation, events, metrics
from fixserve.request_hooks import run_hooks
from fixserve_patches.mlx_lm import replies
from fixserve_patches.mlx_lm.facts import facts_of
from fixserve_patches.mlx_lm.request_body import read_body, replace_body
from fixserve_patches.mlx_lm.upstream import HANDLER, RESPONDER, Wrapped, on_store

NAME = "mlx-lm"
_COMPLETION_PATHS = ("/v1/completions", "/v1/chat/completions", "/chat/completions")
_MAX_KNOWN_MODELS = 64

_exchange = threading.local()
_known_facts: dict[str, ServerFacts] = {}


class _StaleFactsError(ApiError):
    """The hooks ran before the model was loaded, and have to run again with its facts."""

    def __init__(self, facts: ServerFacts) -> None:
        super().__init__("The model changed under this request. Send it again.", status=503)
        self.facts = facts


class _Escape(BaseException):
    """Carries an error past the handler, which turns every Exception into a 404."""

    def __init__(self, error: ApiError) -> None:
        self.error = error


def current_body() -> Mapping[str, Any]:
    """The body, after the hooks, of the request that this thread is handling."""
    body: Mapping[str, Any] = getattr(_exchange, "body", {})
    return body


def _do_post(wrapped: Wrapped, handler: Any, /) -> None:
    if handler.path not in _COMPLETION_PATHS:
        wrapped()
        return
    socket_reader = handler.rfile
    try:
        request = Request(handler.path, read_body(handler))
        model = repr([request.body.get(name) for name in ("model", "draft_model")])
        try:
            _serve(wrapped, handler, request, _known_facts.get(model))
        except _StaleFactsError as stale:
            if len(_known_facts) >= _MAX_KNOWN_MODELS:
                _known_facts.clear()
            _known_facts[model] = stale.facts
            _serve(wrapped, handler, request, stale.facts)
    except ApiError as error:
        replies.send_error(handler, error, in_stream=getattr(_exchange, "streaming", False))
    finally:
        handler.rfile = socket_reader
        vars(_exchange).clear()


def _serve(wrapped: Wrapped, handler: Any, request: Request, facts: ServerFacts | None) -> None:
    window = activation.current_settings().penalty_window
    checked = run_hooks(
        activation.request_hooks(NAME),
        request,
        replace(facts or ServerFacts(), penalty_window=window),
        record_repairs=facts is not None,
    )
    _exchange.body, _exchange.facts = checked.body, facts
    replace_body(handler, dict(checked.body))
    try:
        wrapped()
    except _Escape as escape:
        raise escape.error from None


def _set_stream_headers(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    _exchange.streaming = True
    return wrapped(*args, **kwargs)


def _generate(wrapped: Wrapped, _: Any, /, request: Any, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(_exchange, "facts"):
        return wrapped(request, *args, **kwargs)
    request.checked_with = _exchange.facts
    try:
        return wrapped(request, *args, **kwargs)
    except ApiError as error:
        raise _Escape(error) from None


def _tokenize(
    wrapped: Wrapped, responder: Any, /, tokenizer: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    facts = facts_of(responder.model_provider)
    if getattr(request, "checked_with", facts) != facts:
        raise _StaleFactsError(facts)
    return wrapped(tokenizer, request, *args, **kwargs)


def _fetch(wrapped: Wrapped, _: Any, /, model: Any, tokens: Any) -> Any:
    cache, rest = wrapped(model, tokens)
    events.count_prompt_tokens(reused=len(tokens) - len(rest), computed=len(rest))
    return cache, rest


def _do_get(wrapped: Wrapped, handler: Any, /) -> None:
    path = handler.path.partition("?")[0]
    if path == "/fixserve/status":
        replies.send_json(handler, 200, activation.status())
    elif path == "/fixserve/metrics":
        replies.send(
            handler, 200, metrics.render(activation.status()).encode(), metrics.CONTENT_TYPE
        )
    else:
        wrapped()


WRAPS = (
    Wrap(f"{HANDLER}.do_POST", _do_post),
    Wrap(f"{HANDLER}.do_GET", _do_get),
    Wrap(f"{HANDLER}._set_stream_headers", _set_stream_headers),
    Wrap(f"{RESPONDER}.generate", _generate, parameters=("request",)),
    Wrap(f"{RESPONDER}._tokenize", _tokenize, parameters=("tokenizer", "request")),
    *on_store("fetch_nearest_cache", _fetch),
)
