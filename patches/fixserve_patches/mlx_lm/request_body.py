"""Reads the JSON body of a request from the server's HTTP handler."""

import io
import json
from typing import Any

from fixserve import ApiError
from fixserve.body import parse_body


def read_body(handler: Any) -> dict[str, Any]:
    length = handler.headers.get("Content-Length", "").strip()
    if not (length.isascii() and length.isdigit() and len(length) < 12):
        message = "Send a Content-Length header with the size of the body in bytes."
        raise ApiError(message, status=400 if length else 411, code="invalid_length")
    try:
        return parse_body(handler.rfile.read(int(length)))
    except MemoryError:
        raise ApiError("The body is too large. Send less.", status=413) from None


def replace_body(handler: Any, body: object) -> None:
    """Let the handler read `body` as if the client had sent it."""
    data = json.dumps(body).encode()
    handler.rfile = io.BytesIO(data)
    handler.headers.replace_header("Content-Length", str(len(data)))
