"""Parses the body of a request."""

import json
from collections.abc import Callable
from typing import Any

from fixserve.errors import RequestError

# This is far above any tool schema, and far below the depth at which Python gives up on a copy.
_MAX_DEPTH = 128


def parse_body(data: bytes, loads: Callable[[bytes], Any] = json.loads) -> dict[str, Any]:
    """Return the JSON object that a body is. RequestError says why it is none."""
    try:
        body = loads(data)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        message = f"The body is not valid JSON in UTF-8: {error}."
        raise RequestError(None, message, code="invalid_json") from None
    if not isinstance(body, dict):
        raise RequestError(None, "The body must be a JSON object.", code="invalid_json")
    _check_depth(body)
    return body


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
