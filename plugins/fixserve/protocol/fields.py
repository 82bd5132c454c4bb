"""Reads the fields of a request that has to be translated, and names the place of a wrong one."""

from typing import Any

from fixserve.errors import RequestError
from fixserve.protocol.paths import Body

_NOUNS = {str: "a string", list: "a list", dict: "an object", int: "an integer", bool: "a boolean"}


def field(node: object, name: str, *kinds: type, where: str = "", optional: bool = False) -> Any:
    """Return a field of the object at `where` in a request. Null counts as absent."""
    if not isinstance(node, dict):
        raise RequestError(where, f"{where} must be an object.")
    value = node.get(name)
    if type(value) not in kinds and not (optional and value is None):
        place = f"{where}.{name}".removeprefix(".")
        expected = " or ".join(_NOUNS[kind] for kind in kinds)
        raise RequestError(place, f"{place} must be {expected}.")
    return value


def listed(node: Body, name: str, where: str = "") -> list[tuple[str, Any]]:
    """Return the items of an optional list, each after its place."""
    items = field(node, name, list, where=where, optional=True) or ()
    place = f"{where}.{name}".removeprefix(".")
    return [(f"{place}[{index}]", item) for index, item in enumerate(items)]
