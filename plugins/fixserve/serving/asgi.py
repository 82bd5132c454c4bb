"""Runs the pipeline inside a server that is an ASGI application."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import Any, ClassVar

from fixserve.errors import ApiError, NoRoomYetError
from fixserve.journal.reporting import HEADER
from fixserve.journal.snapshot import PAGES, ROUTES, STATUS_PATH, shown_at
from fixserve.protocol.body import parse_body
from fixserve.protocol.chunk import Chunk
from fixserve.protocol.paths import Body
from fixserve.protocol.privacy import is_private
from fixserve.protocol.request import Request
from fixserve.protocol.sse import CONTENT_TYPE, Splitter, json_object
from fixserve.serving.journaling import journaled
from fixserve.serving.pipeline import Exchange, Pipeline, ServerFacts

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
ReadEdit = Callable[[Callable[[], Awaitable[Body]]], Awaitable[Body]]
_GLANCE_SECONDS = 0.02


class AsgiAdapter:
    """A server's subclass names the `routes` that generate, and says how it differs."""

    routes: ClassVar[Collection[str]]

    def __init__(self, pipeline: Callable[[], Pipeline], status: Callable[[], Body]) -> None:
        self._pipeline = pipeline
        self._status = status
        logging.getLogger("uvicorn.access").addFilter(_is_no_poll)

    def admits(self, authorization: bytes) -> bool:
        """Whether the server would take this header. If not, it gives its own refusal."""
        return True

    def facts(self, request: Request) -> ServerFacts | None:
        """None for a request that the request hooks are not to see."""
        return ServerFacts()

    def body_for_server(self, exchange: Exchange) -> Body:
        return exchange.request.body

    def edit_of_read(self, path: str) -> ReadEdit | None:
        """For a GET. The edit may ask for the server's own JSON, or do without it."""
        return None

    def may_start(self, exchange: Exchange) -> bool:
        """Until then a stream is held back, so that a refusal can still have its status."""
        return True

    def error_in(self, chunk: Chunk, status: int) -> ApiError | None:
        """An error of the server's own, if it is to be said in the dialect's shape."""
        return None

    def error_for(self, exception: Exception) -> ApiError:
        """For what the server has raised."""
        raise exception

    async def serve(self, app: App, scope: Message, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        is_own = scope.get("method") == "GET" and path in ROUTES
        generates = scope.get("method") == "POST" and path in self.routes
        headers = dict(reversed(scope.get("headers", ())))
        edit = self.edit_of_read(path) if scope.get("method") == "GET" else None
        key = headers.get(b"authorization", b"")
        is_admitted = (is_own or generates or edit) and self.admits(key)
        if is_own and (is_admitted or path in PAGES):  # the page has no data, and asks for the key
            await _send_whole(send, 200 if is_admitted else 401, *shown_at(path, self._status()))
        elif is_own:
            error = ApiError("Send the server's API key.", status=401, code="invalid_api_key")
            await _send_whole(send, 401, json.dumps(error.body()).encode())
        elif is_admitted and edit:
            await _read(edit, partial(app, scope, receive), send)
        elif is_admitted:
            await self._generate(app, path, scope, receive, send)
        else:
            await app(scope, receive, send)

    async def _generate(
        self, app: App, path: str, scope: Message, receive: Receive, send: Send
    ) -> None:
        pipeline = self._pipeline()
        reply = _Reply(self, Exchange(pipeline, Request(path, {})), send)
        try:
            request = Request(path, parse_body(data := await _read_body(receive)))
            number = dict(scope["headers"]).get(HEADER.encode(), b"")
            reply.exchange = exchange = Exchange(pipeline, request)
            header_names = [name.decode("latin-1") for name, _ in scope["headers"]]
            exchange.may_be_saved = not is_private(request.body, header_names)
            with journaled(exchange, len(data), number), exchange.as_current(), exchange.cleanup:
                if not request.streams:  # the server itself sees to a stream whose client leaves
                    exchange.cleanup.callback(
                        asyncio.ensure_future(_watch(exchange, receive)).cancel
                    )
                if (facts := self.facts(request)) is not None:
                    exchange.check(facts)
                body = self.body_for_server(exchange)
                await app(scope, _with_body(scope, receive, body), reply.send)
                while isinstance(error := exchange.error, NoRoomYetError):
                    while not (error.may_go_on() or exchange.has_left()):
                        await asyncio.sleep(_GLANCE_SECONDS)
                    if exchange.has_left():
                        break
                    reply, exchange.error = _Reply(self, exchange, send), None
                    await app(scope, _with_body(scope, receive, body), reply.send)
        except ApiError as error:
            reply.exchange.error = error
        except Exception as exception:
            reply.exchange.error = self.error_for(exception)
        await reply.finish()


def _is_no_poll(line: logging.LogRecord) -> bool:
    """An open status page asks each second."""
    return f"{STATUS_PATH} HTTP" not in line.getMessage()


async def _watch(exchange: Exchange, receive: Receive) -> None:
    if (await receive())["type"] == "http.disconnect":
        exchange.has_left = lambda: True


def handed_over(request: Request, steps: Iterable[Callable[[Request], Body | None]]) -> Body:
    """The body for the server, after each step has had the chance to give another."""
    for step in steps:
        request = request.with_body(step(request) or request.body)
    return request.body


class _Reply:
    """The reply on its way out. A stream's end waits for the application's, which may raise."""

    def __init__(self, adapter: AsgiAdapter, exchange: Exchange, send: Send) -> None:
        self._adapter = adapter
        self.exchange = exchange
        self._send = send
        self._start: Message = {}
        self._held: list[bytes] = []
        self._splitter = Splitter()
        self._is_stream = self._is_edited = self._has_started = False

    async def send(self, message: Message) -> None:
        exchange = self.exchange
        try:
            if message["type"] == "http.response.start":
                kind = dict(message["headers"]).get(b"content-type", b"")
                self._start, self._is_stream = message, kind.startswith(CONTENT_TYPE.encode())
                exchange.status = message["status"]
                self._is_edited = message["status"] == 200 and exchange.wants_reply()
            elif exchange.error is None and self._is_stream:
                await self._stream(message.get("body", b""))
            elif exchange.error is None:
                self._held.append(message.get("body", b""))
                if not message.get("more_body"):
                    await self._whole(b"".join(self._held))
        except ApiError as error:  # of a reply hook
            exchange.error = error

    async def _whole(self, data: bytes) -> None:
        chunk = Chunk.of(data, self.exchange.request.dialect)
        if self._start["status"] >= 400:
            self.exchange.error = self._adapter.error_in(chunk, self._start["status"])
        if self.exchange.error is None:
            data = b"".join(self.exchange.edit([chunk])) if self._is_edited else data
            self._start["headers"] = _with_length(self._start["headers"], data)
            self._held = [data]
            await self._flush(more=False)

    async def _stream(self, data: bytes) -> None:
        exchange = self.exchange
        chunk = Chunk.of(data, exchange.request.dialect)
        if chunk.error and (error := self._adapter.error_in(chunk, 500)):
            raise error
        self._held += exchange.edit(self._splitter.feed(chunk)) if self._is_edited else [data]
        if any(self._held) and (self._has_started or self._adapter.may_start(exchange)):
            await self._flush(more=True)

    async def finish(self) -> None:
        exchange, dialect = self.exchange, self.exchange.request.dialect
        try:
            if self._is_stream and exchange.error is None:
                self._held += [*exchange.edit([], last=True), self._splitter.rest]
        except ApiError as failure:
            exchange.error = failure
        if (error := exchange.error) and not self._has_started:
            body = json.dumps(dialect.error_body(error)).encode()
            await _send_whole(self._send, error.status, body)
        elif self._is_stream:
            self._held = [dialect.error_event(error)] if error else self._held
            await self._flush(more=False)

    async def _flush(self, *, more: bool) -> None:
        body, self._held = b"".join(self._held), []
        if not self._has_started:
            self._has_started = True
            await self._send(self._start)
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


async def _read(edit: ReadEdit, ask: Callable[[Send], Awaitable[None]], send: Send) -> None:
    own: list[Message] = []

    async def hold(message: Message) -> None:
        own.append(message)

    async def own_reply() -> Body:
        await ask(hold)
        return json_object(b"".join(message.get("body", b"") for message in own))

    edited = await edit(own_reply)
    if own and own[0]["status"] != 200:
        for message in own:
            await send(message)
    else:
        await _send_whole(send, 200, json.dumps(edited).encode())


async def _read_body(receive: Receive) -> bytes:
    chunks = [await receive()]
    while chunks[-1].get("more_body"):
        chunks.append(await receive())
    return b"".join(chunk.get("body", b"") for chunk in chunks)


def _with_body(scope: Message, receive: Receive, body: Body) -> Receive:
    """Makes the request look as if it had come with this body."""
    data, given = json.dumps(dict(body)).encode(), dict(reversed(scope["headers"]))
    scope["headers"] = _with_length(scope["headers"], data)
    # `curl -d` names no type. A web page must not pass as that: it could send it to any origin.
    is_untyped = given.get(b"content-type", b"") in (b"", b"application/x-www-form-urlencoded")
    if is_untyped and b"origin" not in given:
        others = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
        scope["headers"] = [*others, (b"content-type", b"application/json")]
    waiting = [{"type": "http.request", "body": data, "more_body": False}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await receive()

    return replay


def _with_length(headers: list[tuple[bytes, bytes]], body: bytes) -> list[tuple[bytes, bytes]]:
    others = [pair for pair in headers if pair[0] != b"content-length"]
    return [*others, (b"content-length", b"%d" % len(body))]


async def _send_whole(send: Send, status: int, body: bytes, kind: str = "application/json") -> None:
    headers = _with_length([(b"content-type", kind.encode())], body)
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
