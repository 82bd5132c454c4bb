"""Runs the pipeline inside a server that is built on the standard library's `http.server`."""

import io
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler as Handler
from socket import MSG_DONTWAIT, MSG_PEEK
from socket import socket as Socket  # noqa: N812
from typing import Any, ClassVar

from fixserve.errors import ApiError
from fixserve.journal.reporting import HEADER
from fixserve.journal.snapshot import ROUTES, shown_at
from fixserve.protocol.body import parse_body
from fixserve.protocol.paths import Body
from fixserve.protocol.privacy import is_private
from fixserve.protocol.request import Request
from fixserve.protocol.sse import CONTENT_TYPE, Splitter
from fixserve.serving.journaling import journaled, noting_a_refusal
from fixserve.serving.pipeline import Exchange, Pipeline, ServerFacts
from fixserve.upstream import temporarily


class HttpServerAdapter:
    """Runs the hooks around a handler, whose methods `do_get` and `do_post` are wrappers for.

    A server's subclass names the `routes` that generate, and says how it differs.
    """

    routes: ClassVar[Collection[str]]

    def __init__(self, pipeline: Callable[[], Pipeline], status: Callable[[], Body]) -> None:
        self._pipeline = pipeline
        self._status = status

    def add_headers(self, handler: Any) -> None:
        """Add the headers that the server gives each reply, such as for CORS."""

    def respond(self, exchange: Exchange, run_handler: Callable[[], None]) -> None:
        """Run the request hooks, and then the server's own handler."""
        exchange.check(ServerFacts())
        run_handler()

    def do_get(self, proceed: Callable[[], None], handler: Handler, /) -> None:
        """Serve the status, and leave all other routes to the server."""
        path = handler.path.partition("?")[0]
        if path in ROUTES or HEADER in handler.headers:  # a page and a gateway ask all the time
            vars(handler)["log_request"] = lambda *_: None
        if path in ROUTES:
            self.send(handler, 200, *shown_at(path, self._status()))
        else:
            proceed()

    def do_post(self, proceed: Callable[[], None], handler: Handler, /) -> None:
        """Take a request that generates through the hooks."""
        if handler.path not in self.routes:
            proceed()
            return
        reader = handler.rfile
        reply = _Reply(handler.wfile)
        try:
            with noting_a_refusal(handler.path):
                exchange = self._exchange_of(handler)
            size = int(handler.headers["Content-Length"])
            number = handler.headers.get(HEADER, "")
            with journaled(exchange, size, number), exchange.as_current(), exchange.cleanup:
                self.respond(exchange, partial(_run_handler, proceed, handler, exchange, reply))
                exchange.status = reply.status
        except ApiError as error:
            handler.wfile = reply.socket
            with suppress(OSError):  # the client has left
                self._send_error(handler, error, in_a_stream=reply.is_stream)
        finally:
            handler.rfile = reader
            handler.wfile = reply.socket

    def _exchange_of(self, handler: Handler) -> Exchange:
        exchange = Exchange(self._pipeline(), Request(handler.path, _body_of(handler)))
        exchange.has_left = partial(has_closed, handler.connection)
        exchange.may_be_saved = not is_private(exchange.request.body, handler.headers.keys())
        return exchange

    def _send_error(self, handler: Handler, error: ApiError, *, in_a_stream: bool) -> None:
        dialect = Request(handler.path, {}).dialect
        if in_a_stream:
            handler.wfile.write(dialect.error_event(error))
        else:
            self.send(handler, error.status, json.dumps(dialect.error_body(error)).encode())

    def send(
        self, handler: Handler, code: int, body: bytes, kind: str = "application/json"
    ) -> None:
        """Send a whole reply of fixserve's own."""
        # The server may have prepared the head of a 200, to send it with the finished reply.
        with temporarily(handler, "wfile", io.BytesIO()):
            handler.flush_headers()
        handler.send_response(code)
        handler.send_header("Content-Type", kind)
        handler.send_header("Content-Length", str(len(body)))
        self.add_headers(handler)
        handler.end_headers()
        handler.wfile.write(body)


class _Reply(io.BufferedIOBase):
    """Stands in for the handler's socket. The handler writes its head first, and in one piece."""

    def __init__(self, socket: io.BufferedIOBase) -> None:
        self.socket = socket
        self.edited_by: Exchange | None = None
        self.is_stream = False
        self._head = b""
        self._held: list[bytes] = []
        self._splitter = Splitter()

    @property
    def status(self) -> int | None:
        return int(self._head.split()[1]) if self._head else None

    def write(self, data: Any, /) -> int:
        if not self._head:
            self._write_head(data)
        elif self.edited_by is None:
            self.socket.write(data)
        elif self.is_stream:
            self.socket.write(b"".join(self.edited_by.edit(self._splitter.feed(data))))
        else:
            self._held.append(data)
        return len(data)

    def _write_head(self, head: bytes) -> None:
        """Send the head, unless an edit may yet change the length that it names."""
        self._head = head
        self.is_stream = CONTENT_TYPE.encode() in head
        is_success = head.split()[1:2] == [b"200"]
        if not is_success:
            self.edited_by = None
        if self.is_stream or self.edited_by is None:
            self.socket.write(head)

    def flush(self) -> None:
        if not self.socket.closed:
            self.socket.flush()

    def finish(self) -> None:
        """Send what the editors have held back."""
        if self.edited_by is None or not self._head:
            return
        if self.is_stream:
            data = b"".join([*self.edited_by.edit([], last=True), self._splitter.rest])
        else:
            body = b"".join(self.edited_by.edit([b"".join(self._held)]))
            lines = self._head.rstrip().split(b"\r\n")
            kept = [line for line in lines if not line.lower().startswith(b"content-length:")]
            data = b"\r\n".join([*kept, b"Content-Length: %d" % len(body), b"", body])
        with suppress(OSError):  # the client has left
            self.socket.write(data)


def _run_handler(
    proceed: Callable[[], None], handler: Handler, exchange: Exchange, reply: _Reply
) -> None:
    """Run the server's handler on the request as the hooks have left it."""
    data = json.dumps(dict(exchange.request.body)).encode()
    handler.headers.replace_header("Content-Length", str(len(data)))
    reply.edited_by = exchange if exchange.wants_reply() else None
    handler.rfile = io.BytesIO(data)
    handler.wfile = reply
    proceed()
    reply.finish()


def has_closed(connection: Socket) -> bool:
    """Return whether the other side has closed a connection, without reading from it."""
    try:
        return not connection.recv(1, MSG_PEEK | MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def _body_of(handler: Handler) -> dict[str, Any]:
    length = handler.headers.get("Content-Length", "").strip()
    if not (length.isascii() and length.isdigit() and len(length) < 12):
        message = "Send a Content-Length header with the size of the body in bytes."
        raise ApiError(message, status=400 if length else 411, code="invalid_length")
    try:
        return parse_body(handler.rfile.read(int(length)))
    except MemoryError:
        raise ApiError("The body is too large. Send less.", status=413) from None
