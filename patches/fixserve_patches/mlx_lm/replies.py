"""Writes replies through the server's own HTTP handler."""

import json
from contextlib import suppress
from typing import Any

from fixserve import ApiError


def send(handler: Any, status: int, body: bytes, content_type: str = "application/json") -> None:
    # The server prepares a 200 before it generates, and sends it only with the finished reply.
    handler._headers_buffer = []
    handler.send_response(status)
    handler.send_header("Content-Type", content_type)
    handler.send_header("Content-Length", str(len(body)))
    handler._set_cors_headers()
    handler.end_headers()
    handler.wfile.write(body)


def send_json(handler: Any, status: int, value: object) -> None:
    send(handler, status, json.dumps(value).encode())


def send_error(handler: Any, error: ApiError, *, in_stream: bool) -> None:
    with suppress(OSError):  # the client has left
        if in_stream:
            handler.wfile.write(f"data: {json.dumps(error.body())}\n\n".encode())
        else:
            send_json(handler, error.status, error.body())
