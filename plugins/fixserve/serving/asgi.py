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
from fixserve.serving.journaling import journaled, noting_a_refusal
from fixserve.serving.pipeline import Exchange, Pipeline, ServerFacts

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
ReadEdit = Callable[[Callable[[], Awaitable[Body]]], Awaitable[Body]]
# A request that waits for memory looks this often whether it may go on.
_POLL_SECONDS = 0.02


class AsgiAdapter:
    """Runs the hooks around an ASGI application.

    A server's subclass names the `routes` that generate, and says how it differs.
    """

    routes: ClassVar[Collection[str]]

    def __init__(self, pipeline: Callable[[], Pipeline], status: Callable[[], Body]) -> None:
        self._pipeline = pipeline
        self._status = status
        self._posts = 0
        logging.getLogger("uvicorn.access").addFilter(_is_no_poll)

    def admits(self, authorization: bytes) -> bool:
        """Return whether the server would take this header. If not, it gives its own refusal."""
        return True

    def facts(self, request: Request) -> ServerFacts | None:
        """Return what the request hooks may know, or None if they are not to see this request."""
        return ServerFacts()

    def body_for_server(self, exchange: Exchange) -> Body:
        """Return the body that the application gets."""
        return exchange.request.body

    def edit_of_read(self, path: str) -> ReadEdit | None:
        """Return what changes the reply to a GET. That may ask for the server's JSON, or not."""
        return None

    def may_start(self, exchange: Exchange) -> bool:
        """Return False to hold a stream back, so that a refusal can still have its status."""
        return True

    def error_in(self, chunk: Chunk, status: int) -> ApiError | None:
        """Return an error of the server's own, if it is to be said in the dialect's shape."""
        return None

    def error_for(self, exception: Exception) -> ApiError:
        """Return the error that the client gets for what the server has raised, or raise that."""
        raise exception

    async def serve(self, app: App, scope: Message, receive: Receive, send: Send) -> None:
        """Answer one request, with the application's help wherever that is needed."""
        method = scope.get("method")
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if method == "GET" and path in ROUTES:
            await self._send_status(path, scope, send)
            return
        edit = self.edit_of_read(path) if method == "GET" else None
        if edit and self._is_admitted(scope):
            await _send_edited(edit, partial(app, scope, receive), send)
        elif method == "POST":
            await self._post(app, path, scope, receive, send)
        else:
            await app(scope, receive, send)

    async def _post(
        self, app: App, path: str, scope: Message, receive: Receive, send: Send
    ) -> None:
        self._posts += 1
        try:
            if path in self.routes and self._is_admitted(scope):
                await self._generate(app, path, scope, receive, send)
            else:
                await app(scope, receive, send)
        finally:
            self._posts -= 1

    def _is_admitted(self, scope: Message) -> bool:
        return self.admits(_first_headers(scope).get(b"authorization", b""))

    async def _send_status(self, path: str, scope: Message, send: Send) -> None:
        if self._is_admitted(scope):
            await _send_whole(send, 200, *shown_at(path, self._status()))
        elif path in PAGES:  # the page has no data, and asks for the key
            await _send_whole(send, 401, *shown_at(path, self._status()))
        else:
            error = ApiError("Send the server's API key.", status=401, code="invalid_api_key")
            await _send_whole(send, 401, json.dumps(error.body()).encode())

    async def _generate(
        self, app: App, path: str, scope: Message, receive: Receive, send: Send
    ) -> None:
        pipeline = self._pipeline()
        # This one only tells of a body that cannot be read.
        reply = _Reply(self, Exchange(pipeline, Request(path, {})), send)
        try:
            with noting_a_refusal(path):
                data = await _read_body(receive)
                exchange = Exchange(pipeline, Request(path, parse_body(data)))
            exchange.is_alone = lambda: self._posts == 1
            reply.exchange = exchange
            header_names = [name.decode("latin-1") for name, _ in scope["headers"]]
            exchange.may_be_saved = not is_private(exchange.request.body, header_names)
            number = dict(scope["headers"]).get(HEADER.encode(), b"")
            with journaled(exchange, len(data), number), exchange.as_current(), exchange.cleanup:
                body = self._begin(exchange, receive)
                await app(scope, _with_body(scope, receive, body), reply.send)
                while await _has_waited_for_room(exchange):
                    exchange.error = None
                    reply = _Reply(self, exchange, send)
                    await app(scope, _with_body(scope, receive, body), reply.send)
        except ApiError as error:
            reply.exchange.error = error
        except Exception as exception:
            reply.exchange.error = self.error_for(exception)
        await reply.finish()

    def _begin(self, exchange: Exchange, receive: Receive) -> Body:
        """Watch the client, run the request hooks, and return the body for the application."""
        if not exchange.request.streams:  # the server itself sees to a stream whose client leaves
            watching = asyncio.ensure_future(_note_disconnect(exchange, receive))
            exchange.cleanup.callback(watching.cancel)
        facts = self.facts(exchange.request)
        if facts is not None:
            exchange.check(facts)
        return self.body_for_server(exchange)


async def _has_waited_for_room(exchange: Exchange) -> bool:
    """Wait if the request has found no memory yet, and return whether to try it again."""
    error = exchange.error
    if not isinstance(error, NoRoomYetError):
        return False
    while not (error.may_go_on() or exchange.has_left()):
        await asyncio.sleep(_POLL_SECONDS)
    return not exchange.has_left()


def _first_headers(scope: Message) -> dict[bytes, bytes]:
    """Return the first value of each header, which is the one that the application reads."""
    return dict(reversed(scope.get("headers", ())))


def _is_no_poll(line: logging.LogRecord) -> bool:
    """Keep the requests of an open status page, which come each second, out of the log."""
    return f"{STATUS_PATH} HTTP" not in line.getMessage()


async def _note_disconnect(exchange: Exchange, receive: Receive) -> None:
    if (await receive())["type"] == "http.disconnect":
        exchange.has_left = lambda: True


def handed_over(request: Request, steps: Iterable[Callable[[Request], Body | None]]) -> Body:
    """Return the body for the server, after each step has had the chance to give another."""
    for step in steps:
        request = request.with_body(step(request) or request.body)
    return request.body


class _Reply:
    """Passes a reply on. A stream ends only once the application has, since that may raise."""

    def __init__(self, adapter: AsgiAdapter, exchange: Exchange, send: Send) -> None:
        self._adapter = adapter
        self.exchange = exchange
        self._send = send
        self._start: Message = {}
        self._held: list[bytes] = []
        self._splitter = Splitter()
        self._is_stream = False
        self._is_edited = False
        self._has_started = False

    async def send(self, message: Message) -> None:
        """Take the application's next message."""
        try:
            if message["type"] == "http.response.start":
                self._note_start(message)
            elif self.exchange.error is not None:
                return
            elif self._is_stream:
                await self._stream(message.get("body", b""))
            else:
                self._held.append(message.get("body", b""))
                if not message.get("more_body"):
                    await self._whole(b"".join(self._held))
        except ApiError as error:  # a reply hook has failed the request
            self.exchange.error = error

    def _note_start(self, message: Message) -> None:
        self._start = message
        kind = dict(message["headers"]).get(b"content-type", b"")
        self._is_stream = kind.startswith(CONTENT_TYPE.encode())
        self.exchange.status = message["status"]
        self._is_edited = message["status"] == 200 and self.exchange.wants_reply()

    async def _whole(self, data: bytes) -> None:
        chunk = Chunk.of(data, self.exchange.request.dialect)
        if self._start["status"] >= 400:
            self.exchange.error = self._adapter.error_in(chunk, self._start["status"])
        if self.exchange.error is not None:
            return
        if self._is_edited:
            data = b"".join(self.exchange.edit([chunk]))
        self._start["headers"] = _with_length(self._start["headers"], data)
        self._held = [data]
        await self._flush(more=False)

    async def _stream(self, data: bytes) -> None:
        exchange = self.exchange
        chunk = Chunk.of(data, exchange.request.dialect)
        error = self._adapter.error_in(chunk, 500) if chunk.error else None
        if error is not None:
            raise error
        if self._is_edited:
            self._held += exchange.edit(self._splitter.feed(chunk))
        else:
            self._held.append(data)
        if any(self._held) and (self._has_started or self._adapter.may_start(exchange)):
            await self._flush(more=True)

    async def finish(self) -> None:
        """Send the end of a stream, or the error that has ended the request."""
        exchange = self.exchange
        dialect = exchange.request.dialect
        try:
            if self._is_stream and exchange.error is None:
                self._held += [*exchange.edit([], last=True), self._splitter.rest]
        except ApiError as failure:
            exchange.error = failure
        error = exchange.error
        if error and not self._has_started:
            body = json.dumps(dialect.error_body(error)).encode()
            await _send_whole(self._send, error.status, body)
        elif self._is_stream:
            if error:
                self._held = [dialect.error_event(error)]
            await self._flush(more=False)

    async def _flush(self, *, more: bool) -> None:
        body = b"".join(self._held)
        self._held = []
        if not self._has_started:
            self._has_started = True
            await self._send(self._start)
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


async def _send_edited(edit: ReadEdit, ask: Callable[[Send], Awaitable[None]], send: Send) -> None:
    """Send the edited reply to a GET, or the application's own if that is no success."""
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
    """Make the request look as if it had come with this body, and return its `receive`."""
    data = json.dumps(dict(body)).encode()
    given = _first_headers(scope)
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
