"""Connects mlx-vlm's server to the pipeline of hooks."""

import asyncio
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from fixserve import ApiError, Chunk, Exchange, Proceed, Request, ServerFacts, current_exchange
from fixserve.host.activation import pipeline_of, status
from fixserve.protocol.paths import Body
from fixserve.seam import Wrap
from fixserve.serving.asgi import App, AsgiAdapter, Message, ReadEdit, Receive, Send, handed_over
from fixserve.serving.http_server import has_closed
from fixserve_patches.mlx.leading_space import leading_space
from fixserve_patches.mlx_vlm.adapter import journal
from fixserve_patches.mlx_vlm.adapter.answer_stops import answer_stops
from fixserve_patches.mlx_vlm.adapter.generation import streaming
from fixserve_patches.mlx_vlm.adapter.server import (
    ReplyItems,
    handing_over,
    listing_models,
    noting_errors,
    submitting,
)
from fixserve_patches.mlx_vlm.adapter.upstream import API_KEY_VARIABLE, NAME, SERVER
from fixserve_patches.mlx_vlm.state import PROCESS
from fixserve_patches.shared import model_list
from fixserve_patches.shared.messages_extras import messages_hooks

_GENERATING = ("/chat/completions", "/responses", "/messages")


class _Adapter(AsgiAdapter):
    """Runs the hooks on chat completions. The other APIs keep the server's checks and errors."""

    routes = (*_GENERATING, *(f"/v1{route}" for route in _GENERATING))

    def admits(self, authorization: bytes) -> bool:
        key = os.environ.get(API_KEY_VARIABLE)
        return not key or secrets.compare_digest(authorization, f"Bearer {key}".encode())

    def facts(self, request: Request) -> ServerFacts | None:
        return None if request.dialect.names_events else ServerFacts()

    def body_for_server(self, exchange: Exchange) -> Body:
        return handed_over(exchange.request, handing_over.steps)

    def edit_of_read(self, path: str) -> ReadEdit | None:
        if path in model_list.ROUTES and listing_models.steps:
            return listing_models.steps[0]
        return None

    def may_start(self, exchange: Exchange) -> bool:
        return exchange.is_generating

    def error_in(self, chunk: Chunk, status: int) -> ApiError | None:
        if chunk.dialect.names_events:
            return None
        found = chunk.json.get("detail") or chunk.json.get("error")
        if isinstance(found, list):
            return _validation_error(found[0])
        error = chunk.dialect.error({"error": found or "The request failed. See the server's log."})
        return ApiError(error.message or str(found), status=status, code=error.code)


def _validation_error(problem: Body) -> ApiError:
    """Return an error for a problem that FastAPI has found, without the input that it quotes."""
    location = problem["loc"]  # such as ["body", "temperature"]
    if len(location) == 1 and problem.get("type") == "model_attributes_type":
        message = "The body was not read as JSON. Send it with Content-Type: application/json."
        return ApiError(message, status=400)
    param = str(location[1]) if len(location) > 1 else None
    message = f"{param or 'The body'} is not valid: {problem['msg']}."
    return ApiError(message, status=400, param=param)


_adapter = _Adapter(
    partial(pipeline_of, NAME, messages_hooks(NAME, answer_stops, leading_space)), status
)


async def _route(app: App, router: object, /, scope: Message, receive: Receive, send: Send) -> None:
    """Pass a request to the server through the pipeline.

    The app is made on import, so its router is wrapped. That is inside its CORS middleware.
    """
    module = sys.modules[SERVER]
    if router is not getattr(getattr(module, "app", None), "router", None):
        await app(scope, receive, send)
    elif hasattr(module, "ResponseGenerator"):
        await _adapter.serve(app, scope, receive, send)
    else:
        # uvicorn's `receive` is a method of an object that holds the connection.
        transport = getattr(getattr(receive, "__self__", None), "transport", None)
        await _adapter.serve(partial(_in_turn, app, transport), scope, receive, send)


async def _in_turn(
    app: App, transport: asyncio.Transport | None, scope: Message, receive: Receive, send: Send
) -> None:
    """Serve one request at a time, since a server without a batch has only one detokenizer."""

    async def send_and_yield(message: Message) -> None:
        await send(message)
        await asyncio.sleep(0)  # it generates in the event loop, and would not see a client leave

    exchange = current_exchange()
    if exchange is not None and transport is not None:
        exchange.has_left = partial(_has_closed, transport)
    async with PROCESS.one_at_a_time if exchange else nullcontext():
        await app(scope, receive, send_and_yield)


def _has_closed(transport: asyncio.Transport) -> bool:
    """Ask the socket itself, since the event loop stands still while a whole reply is generated."""
    if transport.is_closing():
        return True
    with socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno())) as connection:
        return has_closed(connection)


def _submit(proceed: Proceed[Any], /) -> object:
    """Note the errors and the progress of a reply from the generation thread."""
    exchange = current_exchange()

    def advance() -> object:
        with noting_errors(exchange):
            item = next(tokens)
        reply.note_token()
        if item.finish_reason:
            reply.end(context.prompt_tokens, getattr(item, "cached_tokens", 0))
        return item

    with noting_errors(exchange):
        context, tokens = proceed()
    reply = journal.Reply()
    if exchange is not None:
        exchange.is_generating = True
    return context, ReplyItems(tokens, advance)


def _stream(proceed: Proceed[Any], /) -> Iterator[object]:
    """Note the errors and the progress of a reply in the releases without a batch."""
    exchange = current_exchange()
    with noting_errors(exchange), ExitStack() as ending:
        reply = journal.Reply()
        for result in proceed():
            reply.note_token()
            if exchange is not None and not exchange.is_generating:
                exchange.is_generating = True
                ending.callback(reply.end, result.prompt_tokens, 0)
            yield result


_ROUTER = Wrap("starlette.routing:Router.__call__", _route, parameters=("scope", "receive", "send"))
WRAPS = (_ROUTER, submitting(_submit), streaming(_stream))
