"""Connects the server to the host: request hooks, errors in OpenAI's shape, and status routes."""

import json
import secrets
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any

from fixserve import ApiError, Request, ServerFacts, Wrap, activation, metrics
from fixserve.body import parse_body
from fixserve.request_hooks import run_hooks
from fixserve_patches.llama_cpp.errors import as_api_error
from fixserve_patches.llama_cpp.exchange import CURRENT, Exchange
from fixserve_patches.llama_cpp.responder import Responder, send_whole
from fixserve_patches.llama_cpp.upstream import APP, NAME, Wrapped

Receive = Callable[[], Awaitable[dict[str, Any]]]


class _Middleware:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._server: Any = import_module(APP)

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Any) -> None:
        route = (
            scope.get("method"),
            scope.get("path", "").removeprefix(scope.get("root_path", "")),
        )
        if route in (("GET", "/fixserve/status"), ("GET", "/fixserve/metrics")):
            await self._report(scope, route[1], send)
        elif route[0] == "POST" and route[1].endswith("/completions") and self._admits(scope):
            await self._complete(scope, route[1], receive, send)
        else:
            await self._app(scope, receive, send)

    def _admits(self, scope: dict[str, Any]) -> bool:
        if (key := self._server._server_settings.api_key) is None:
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and secrets.compare_digest(given.strip(), key.encode())

    async def _report(self, scope: dict[str, Any], path: str, send: Any) -> None:
        if not self._admits(scope):
            error = ApiError("Send the server's API key.", status=401, code="invalid_api_key")
            await send_whole(send, 401, json.dumps(error.body()))
        elif path == "/fixserve/status":
            await send_whole(send, 200, json.dumps(activation.status()))
        else:
            await send_whole(send, 200, metrics.render(activation.status()), metrics.CONTENT_TYPE)

    async def _complete(
        self, scope: dict[str, Any], path: str, receive: Receive, send: Any
    ) -> None:
        exchange = Exchange({})
        responder, reset = Responder(send, exchange), CURRENT.set(exchange)
        try:
            request = Request(path, parse_body(await _read(receive)))
            hooks = activation.request_hooks(NAME)
            exchange.body = run_hooks(hooks, request, self._facts()).body
            data = json.dumps(dict(exchange.body)).encode()
            replaced = {b"content-length": b"%d" % len(data), b"content-type": b"application/json"}
            headers = [header for header in scope["headers"] if header[0] not in replaced]
            scope = scope | {"headers": [*headers, *replaced.items()]}
            await self._app(scope, _replaying(data, receive), responder.send)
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


async def _read(receive: Receive) -> bytes:
    chunks = [await receive()]
    while chunks[-1].get("more_body"):
        chunks.append(await receive())
    return b"".join(chunk.get("body", b"") for chunk in chunks)


def _replaying(data: bytes, receive: Receive) -> Receive:
    waiting = [{"type": "http.request", "body": data, "more_body": False}]

    async def replay() -> dict[str, Any]:
        return waiting.pop() if waiting else await receive()

    return replay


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
