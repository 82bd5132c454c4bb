"""Connects the server to the host: request hooks, errors in OpenAI's shape, and status routes."""

import asyncio
import json
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any

import wrapt

from fixserve import ApiError, Request, ServerFacts, Wrap, activation, events
from fixserve.body import parse_body
from fixserve.request_hooks import run_hooks
from fixserve_patches.asgi import REPORTS, Receive, read_body, send_report, send_whole, with_body
from fixserve_patches.mlx_vlm.exchange import CURRENT, Exchange, noting_errors
from fixserve_patches.mlx_vlm.upstream import (
    API_KEY_VARIABLE,
    NAME,
    ONE_STAGE,
    RESPONDER,
    SERVER,
    STAGED,
    Wrapped,
)

_CHATS = ("/chat/completions", "/v1/chat/completions")
_OTHER_DIALECTS = ("/responses", "/v1/responses", "/messages", "/v1/messages")


class _Responder:
    """Holds a reply back until generation has begun, so that a refusal can still be a 400."""

    def __init__(self, send: Any, exchange: Exchange, *, reshape: bool) -> None:
        self._send = send
        self._exchange = exchange
        self._reshape = reshape
        self._held: list[dict[str, Any]] = []
        self._started = False

    async def send(self, message: dict[str, Any]) -> None:
        body = message.get("body", b"")
        if self._reshape and body.startswith(b'data: {"error"'):
            self._exchange.error = self._exchange.error or _error_in(body[5:], 500)
        if self._exchange.error is not None:
            return
        self._held.append(message)
        if self._started or (self._exchange.begun and self._held[0]["status"] == 200):
            await self._flush()

    async def finish(self) -> None:
        error, status = self._exchange.error, self._held[0].get("status", 0) if self._held else 0
        if error is None and self._reshape and status >= 400:
            error = _error_in(b"".join(message.get("body", b"") for message in self._held), status)
        if error is None:
            await self._flush()
        elif self._started:
            event = error.body() if self._reshape else {"type": "error", **error.body()}
            name = "" if self._reshape else "event: error\n"
            body = f"{name}data: {json.dumps(event)}\n\n".encode()
            await self._send({"type": "http.response.body", "body": body})
        else:
            await send_whole(self._send, error.status, json.dumps(error.body()))

    async def _flush(self) -> None:
        self._started = True
        while self._held:
            await self._send(self._held.pop(0))
        if isinstance(_turn(), asyncio.Lock):
            # That server generates in the event loop, and would never see its client leave.
            await asyncio.sleep(0)


def _error_in(data: bytes, status: int) -> ApiError:
    """The server's own error, which comes in several shapes."""
    try:
        reply = json.loads(data)
        found = reply.get("detail") or reply["error"]
    except (ValueError, KeyError, AttributeError):
        return ApiError("The request failed. The server's log says why.", status=status)
    if isinstance(found, list):  # from validation, where it would also quote the input
        param = str([*found[0]["loc"], None][1])
        return ApiError(f"{param} is not valid: {found[0]['msg']}.", status=400, param=param)
    message = found.get("message", found) if isinstance(found, dict) else found
    return ApiError(
        str(message), status=status, code=found.get("code") if isinstance(found, dict) else None
    )


@cache
def _turn() -> Any:
    """A server without a batch has one detokenizer, so its replies must not interleave."""
    return nullcontext() if hasattr(sys.modules[SERVER], "ResponseGenerator") else asyncio.Lock()


def _admits(scope: dict[str, Any]) -> bool:
    key = os.environ.get(API_KEY_VARIABLE)
    given = dict(scope["headers"]).get(b"authorization", b"")
    return not key or secrets.compare_digest(given, f"Bearer {key}".encode())


async def _route(wrapped: Wrapped, router: Any, /, scope: Any, receive: Receive, send: Any) -> None:
    """The app is made on import, so its router is wrapped. That is inside its CORS middleware."""
    app = getattr(sys.modules[SERVER], "app", None)
    ours = scope["type"] == "http" and router is getattr(app, "router", None)
    route = (scope.get("method"), scope.get("path"))
    if ours and route in REPORTS:
        await send_report(send, scope["path"], admitted=_admits(scope))
    elif ours and route[0] == "POST" and route[1] in (*_CHATS, *_OTHER_DIALECTS) and _admits(scope):
        await _generate(wrapped, scope, receive, send)
    else:
        await wrapped(scope, receive, send)


async def _generate(app: Wrapped, scope: dict[str, Any], receive: Receive, send: Any) -> None:
    exchange, is_chat = Exchange({}), scope["path"] in _CHATS
    responder, reset = _Responder(send, exchange, reshape=is_chat), CURRENT.set(exchange)
    try:
        exchange.body = parse_body(await read_body(receive))
        if is_chat:
            facts = ServerFacts(penalty_window=activation.current_settings().penalty_window)
            request = Request(scope["path"], exchange.body)
            exchange.body = run_hooks(activation.request_hooks(NAME), request, facts).body
        changed, receive = with_body(scope, receive, exchange.body)
        scope.update(changed)
        async with _turn():
            await app(scope, receive, responder.send)
    except ApiError as error:
        exchange.error = error
    finally:
        CURRENT.reset(reset)
    await responder.finish()


class _Tokens(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The server's iterator over a reply, which other threads go on reading."""

    def __init__(self, tokens: Any, exchange: Exchange | None, prompt_tokens: int) -> None:
        super().__init__(tokens)
        self._self_exchange = exchange
        self._self_prompt_tokens = prompt_tokens

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        with noting_errors(self._self_exchange):
            item = next(self.__wrapped__)
        if item.finish_reason:
            reused = getattr(item, "cached_tokens", 0)
            events.count_prompt_tokens(reused=reused, computed=self._self_prompt_tokens - reused)
        return item


def _queue_request(wrapped: Wrapped, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    with noting_errors(exchange := CURRENT.get()):
        context, tokens = wrapped(*args, **kwargs)
    if exchange is not None:
        exchange.begun = True
    return context, _Tokens(tokens, exchange, context.prompt_tokens)


def _stream_generate(wrapped: Wrapped, _: None, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with noting_errors(exchange := CURRENT.get()):
        for result in wrapped(*args, **kwargs):
            if exchange is not None and not exchange.begun:
                exchange.begun = True
                events.count_prompt_tokens(reused=0, computed=result.prompt_tokens)
            yield result


WRAPS = (
    Wrap("starlette.routing:Router.__call__", _route, parameters=("scope", "receive", "send")),
    Wrap(f"{RESPONDER}.generate", _queue_request, versions=STAGED),
    Wrap("mlx_vlm.generate:stream_generate", _stream_generate, versions=ONE_STAGE),
)
