"""Connects llama-cpp-python's server to the pipeline of hooks."""

import secrets
from functools import partial
from importlib import import_module
from typing import Any

from fixserve import ApiError, Request, ServerFacts
from fixserve.host.activation import pipeline_of, status
from fixserve.host.seams import are_present
from fixserve.serving.asgi import AsgiAdapter
from fixserve_patches.features.upstream import LazyModule, Namespace, Wrapped
from fixserve_patches.llama_cpp.adapter.errors import as_api_error
from fixserve_patches.llama_cpp.adapter.upstream import APP, LLAMA, NAME

_PROXY = Namespace("llama_cpp.server.model:LlamaProxy")
FACTS = (APP.seam("_llama_proxy"), *_PROXY.seams("_model_settings_dict _current_model"))
FACTS += LLAMA.seams("_n_vocab _n_ctx")

_server: Any = LazyModule(APP.path)


class _Adapter(AsgiAdapter):
    routes = ("/v1/completions", "/v1/engines/copilot-codex/completions", "/v1/chat/completions")

    def admits(self, authorization: bytes) -> bool:
        if (key := next(_server.get_server_settings()).api_key) is None:
            return True
        scheme, _, given = authorization.partition(b" ")
        return scheme.lower() == b"bearer" and secrets.compare_digest(given.strip(), key.encode())

    def facts(self, request: Request) -> ServerFacts:
        proxy = _server._llama_proxy if are_present(FACTS) else None
        # With several models, the loaded one may not be the one that will answer.
        if proxy is None or len(proxy._model_settings_dict) > 1 or not proxy._current_model:
            return ServerFacts()
        llama = proxy._current_model  # it may be closing, so its native side is left alone
        return ServerFacts(vocabulary_size=llama._n_vocab, context_size=llama._n_ctx)

    def error_for(self, exception: Exception) -> ApiError:
        return as_api_error(exception)


def _create_app(wrapped: Wrapped[Any], _: None, /, *args: object, **kwargs: object) -> object:
    app, adapter = wrapped(*args, **kwargs), _Adapter(partial(pipeline_of, NAME), status)
    middleware = import_module("starlette.middleware").Middleware
    # Innermost, so that these replies get the CORS headers too.
    app.user_middleware.append(middleware(lambda app: partial(adapter.serve, app)))
    return app


def _word_error(
    wrapped: Wrapped[object], _: object, /, error: Exception, body: object = None
) -> object:
    if body is not None and "context window" in str(error):
        return wrapped(error=error, body=body)  # upstream has OpenAI's own wording for this
    converted = as_api_error(error)
    return converted.status, converted.body()["error"]


_ERRORS = Namespace("llama_cpp.server.errors:RouteErrorHandler")
WRAPS = (
    APP.seam("get_server_settings"),
    APP.wrap("create_app", _create_app),
    _ERRORS.wrap("error_message_wrapper", _word_error, "error body"),
)
