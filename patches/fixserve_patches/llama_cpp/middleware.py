"""Connects the server to the host: request hooks, errors in OpenAI's shape, and status routes."""

import secrets
from importlib import import_module
from typing import Any

from fixserve import Request, ServerFacts, Wrap, activation
from fixserve.body import parse_body
from fixserve.request_hooks import run_hooks
from fixserve_patches.asgi import REPORTS, Receive, read_body, send_report, with_body
from fixserve_patches.llama_cpp.errors import as_api_error
from fixserve_patches.llama_cpp.exchange import CURRENT, Exchange
from fixserve_patches.llama_cpp.responder import Responder
from fixserve_patches.llama_cpp.upstream import APP, NAME, Wrapped


class _Middleware:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._server: Any = import_module(APP)

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Any) -> None:
        route = (
            scope.get("method"),
            scope.get("path", "").removeprefix(scope.get("root_path", "")),
        )
        if route in REPORTS:
            await send_report(send, route[1], admitted=self._admits(scope))
        elif route[0] == "POST" and route[1].endswith("/completions") and self._admits(scope):
            await self._complete(scope, route[1], receive, send)
        else:
            await self._app(scope, receive, send)

    def _admits(self, scope: dict[str, Any]) -> bool:
        if (key := self._server._server_settings.api_key) is None:
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and secrets.compare_digest(given.strip(), key.encode())

    async def _complete(
        self, scope: dict[str, Any], path: str, receive: Receive, send: Any
    ) -> None:
        exchange = Exchange({})
        responder, reset = Responder(send, exchange), CURRENT.set(exchange)
        try:
            request = Request(path, parse_body(await read_body(receive)))
            hooks = activation.request_hooks(NAME)
            exchange.body = run_hooks(hooks, request, self._facts()).body
            await self._app(*with_body(scope, receive, exchange.body), responder.send)
        except Exception as error:
            await responder.fail(as_api_error(error))
        else:
            await responder.finish()
        finally:
            CURRENT.reset(reset)

    def _facts(self) -> ServerFacts:
        window, proxy = activation.current_settings().penalty_window, self._server._llama_proxy
        # With several models, the loaded one may not be the one that will answer.
        if len(proxy._model_settings_dict) > 1 or (llama := proxy._current_model) is None:
            return ServerFacts(penalty_window=window)
        sizes = {"vocabulary_size": llama._n_vocab, "context_size": llama._n_ctx}
        return ServerFacts(**sizes, penalty_window=window)


def _create_app(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Any:
    app = wrapped(*args, **kwargs)
    # Innermost, so that these replies get the CORS headers too.
    app.user_middleware.append(import_module("starlette.middleware").Middleware(_Middleware))
    return app


def _error_message(wrapped: Wrapped, _: Any, /, error: Exception, body: Any = None) -> Any:
    if body is not None and "context window" in str(error):
        return wrapped(error=error, body=body)  # upstream has OpenAI's own wording for this
    converted = as_api_error(error)
    return converted.status, converted.body()["error"]


WRAPS = (
    Wrap(f"{APP}:create_app", _create_app),
    Wrap(
        "llama_cpp.server.errors:RouteErrorHandler.error_message_wrapper",
        _error_message,
        parameters=("error", "body"),
    ),
)
