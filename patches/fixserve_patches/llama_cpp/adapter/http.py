"""Connects llama-cpp-python's server to the pipeline of hooks, and words its errors."""

import re
import secrets
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from fixserve import ApiError, Exchange, Namespace, Proceed, Request, RequestError, ServerFacts
from fixserve.errors import ContextFullError
from fixserve.host.activation import pipeline_of, status
from fixserve.host.seams import are_present
from fixserve.protocol.paths import Body
from fixserve.records import Model, log_failure, show_model
from fixserve.seam import Stage
from fixserve.serving.asgi import AsgiAdapter, ReadEdit, handed_over
from fixserve.upstream import LazyModule
from fixserve_patches.llama_cpp.adapter.upstream import APP, LLAMA, NAME
from fixserve_patches.shared.messages_extras import messages_hooks

_PROXY = Namespace("llama_cpp.server.model:LlamaProxy")
FACTS = (
    APP.seam("_llama_proxy"),
    *_PROXY.seams("_model_settings_dict _current_model"),
    *LLAMA.seams("_n_vocab _n_ctx"),
)
MODELS = (*FACTS, _PROXY.seam("_current_model_alias"))

_server: Any = LazyModule(APP.path)
# Each step may give another body for the server to validate.
handing_over: Stage[Callable[[Request], Body | None]] = Stage()
listing_models: Stage[ReadEdit] = Stage()
TOO_LONG = re.compile(r"Requested tokens \((\d+)\) exceed context window of (\d+)")
_TOO_LONG_WITH_IMAGES = re.compile(r"Prompt exceeds n_ctx: (\d+) > (\d+)")


class _Adapter(AsgiAdapter):
    """Gives the pipeline this server's routes, key, model and errors."""

    routes = ("/v1/completions", "/v1/engines/copilot-codex/completions", "/v1/chat/completions")

    def admits(self, authorization: bytes) -> bool:
        key = next(_server.get_server_settings()).api_key
        if key is None:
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

    def body_for_server(self, exchange: Exchange) -> Body:
        return handed_over(exchange.request, handing_over.steps)

    def edit_of_read(self, path: str) -> ReadEdit | None:
        if path == "/v1/models" and listing_models.steps:
            return listing_models.steps[0]
        return None

    def error_for(self, exception: Exception) -> ApiError:
        return as_api_error(exception)


def context_sizes() -> dict[str, int | None]:
    """Return each model's context size by its alias, the default one first.

    This does not wait for the model's lock.
    """
    proxy = _server._llama_proxy
    sizes = {
        alias: settings.n_ctx or None for alias, settings in proxy._model_settings_dict.items()
    }
    if llama := proxy._current_model:
        sizes[proxy._current_model_alias] = llama._n_ctx
    return sizes


def _loaded_model() -> Model | None:
    proxy = _server._llama_proxy if are_present(MODELS) else None
    if proxy is None or (llama := proxy._current_model) is None:
        return None
    return Model(proxy._current_model_alias, llama._n_ctx)


def _create_app(result: Any, /) -> None:
    show_model(_loaded_model)
    adapter = _Adapter(partial(pipeline_of, NAME, messages_hooks(NAME)), status)
    middleware = import_module("starlette.middleware").Middleware
    # Innermost, so that these replies get the CORS headers too.
    result.user_middleware.append(middleware(lambda app: partial(adapter.serve, app)))


def _word_error(proceed: Proceed[object], /, error: Exception, body: object = None) -> object:
    if body is not None and "context window" in str(error):
        return proceed()  # upstream has OpenAI's own wording for this
    converted = as_api_error(error)
    return converted.status, converted.body().get("error")


def as_api_error(error: BaseException) -> ApiError:
    """Return the error that a client gets for an exception in the server."""
    while inner := getattr(error, "exceptions", None):  # a task group wraps its errors
        error = inner[0]
    if isinstance(error, ApiError):
        return error
    if type(error).__name__ == "RequestValidationError":
        first = error.errors()[0]  # type: ignore[attr-defined]
        path = first["loc"][1:]  # its location begins with "body"
        param = str(path[0]) if path else None
        return RequestError(param, f"{param or 'The body'} is not valid: {first['msg']}.")
    if found := TOO_LONG.search(str(error)):
        message = f"The prompt has {found[1]} tokens and the context holds {found[2]}. Shorten it."
        return RequestError("messages", message, code="context_length_exceeded")
    if found := _TOO_LONG_WITH_IMAGES.search(str(error)):
        return ContextFullError(int(found[1]), int(found[2]))
    if str(error) == "Failed to create bitmap from image bytes":
        message = "An image does not load. Send a whole PNG or JPEG."
        return RequestError("messages", message, code="invalid_image")
    if isinstance(error, UnicodeEncodeError):
        return RequestError(None, "The request holds half of a UTF-16 surrogate pair. Remove it.")
    if type(error).__module__.startswith("jinja2"):
        return RequestError("messages", f"The model cannot read these messages: {error}")
    log_failure("generating", error)
    message = f"The request failed ({type(error).__name__}: {error}). The server log shows where."
    return ApiError(message, code="generation_failed")


_WORDING = Namespace("llama_cpp.server.errors:RouteErrorHandler")
WRAPS = (
    APP.seam("get_server_settings"),
    APP.wrap("create_app", _create_app),
    _WORDING.wrap("error_message_wrapper", _word_error),
)
