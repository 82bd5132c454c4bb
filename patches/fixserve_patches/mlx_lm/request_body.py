"""Reads the JSON body of a request from the server's HTTP handler."""

import io
import json
from typing import Any

from fixserve import ApiError, RequestError

# Far above any tool schema, and far below the depth at which Python gives up on copying it.
_MAX_DEPTH = 128


def read_body(handler: Any) -> dict[str, Any]:
    length = handler.headers.get("Content-Length", "").strip()
    if not (length.isascii() and length.isdigit() and len(length) < 12):
        message = "Send a Content-Length header with the size of the body in bytes."
        raise ApiError(message, status=400 if length else 411, code="invalid_length")
    try:
        body = json.loads(handler.rfile.read(int(length)))
    except RecursionError:
        raise _too_deep() from None
    except MemoryError:
        raise ApiError("The body is too large. Send less.", status=413) from None
    except ValueError as error:
        message = f"The body is not valid JSON in UTF-8: {error}."
        raise RequestError(None, message, code="invalid_json") from None
    if not isinstance(body, dict):
        raise RequestError(None, "The body must be a JSON object.", code="invalid_json")
    _check_depth(body)
    return body


def replace_body(handler: Any, body: object) -> None:
    """Let the handler read `body` as if the client had sent it."""
    data = json.dumps(body).encode()
    handler.rfile = io.BytesIO(data)
    handler.headers.replace_header("Content-Length", str(len(data)))


def _check_depth(body: dict[str, Any]) -> None:
    level: list[Any] = [body]
    for _ in range(_MAX_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, (dict, list))]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(None, f"The body must nest at most {_MAX_DEPTH} deep.", code="invalid_json")
