"""Reads a server's errors, and refuses what cannot be translated."""

from typing import Any

from fixserve import ApiError, RequestError
from fixserve.errors import ContextFullError
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.paths import Body, at

_NOUNS = {str: "a string", list: "a list", dict: "an object", int: "an integer", bool: "a boolean"}


def error_told_by(reply: Body, status: int) -> ApiError:
    """The error of a reply, to be said again in another dialect or in a stream."""
    error = Dialect().error({"error": reply.get("detail"), **reply})
    message = error.message or f"The server answered {status}. Its log may say why."
    param = at(reply, ("error", "param"))
    usual = ApiError(message, status=status if status >= 400 else 500, param=param, code=error.code)
    return ContextFullError.told_by(message) or usual


def field(node: object, name: str, *kinds: type, where: str = "", optional: bool = False) -> Any:
    """A field of the object at `where` in a request. Null counts as absent."""
    if not isinstance(node, dict):
        raise RequestError(where, f"{where} must be an object.")
    if type(value := node.get(name)) not in kinds and not (optional and value is None):
        place = f"{where}.{name}".removeprefix(".")
        expected = " or ".join(_NOUNS[kind] for kind in kinds)
        raise RequestError(place, f"{place} must be {expected}.")
    return value


def listed(node: Body, name: str, where: str = "") -> list[tuple[str, Any]]:
    """The items of an optional list, each with its place."""
    items = field(node, name, list, where=where, optional=True) or ()
    return [(f"{where}.{name}[{n}]".removeprefix("."), item) for n, item in enumerate(items)]
