"""Gives an argument that was written as plain text the type that its tool's schema names."""

import json
from collections.abc import Sequence
from typing import Any

from fixserve.protocol.paths import Body, at

_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_TYPES |= {type(None): "null", str: "string"}
# Templates that print a value with Python's `str` teach the model these.
_PYTHON = {"True": "true", "False": "false", "None": "null"}


def parameters_of(tools: Sequence[Body]) -> dict[str, Any]:
    return {str(at(t, ("function", "name"))): at(t, ("function", "parameters")) for t in tools}


def typed(text: str, parameters: Any, name: str) -> Any:
    """A value that does not fit stays as it was written."""
    allowed = _types_in(at(parameters, ("properties", name)), parameters, set())
    try:
        value = json.loads(_PYTHON.get(text.strip(), text), parse_constant=int)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    kind = _TYPES[type(value)]
    fits = not allowed or kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits and kind != "string" else text


def _types_in(schema: Any, root: Any, seen: set[int]) -> set[str]:
    if not isinstance(schema, dict) or id(schema) in seen:
        return set()
    seen.add(id(schema))
    named = schema.get("type") or []
    kinds = {*map(str, named)} if isinstance(named, list) else {str(named)}
    values = [*_listed(schema, "enum"), *([schema["const"]] if "const" in schema else [])]
    kinds |= {_TYPES[type(value)] for value in values}
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema, key)]
    if str(reference := schema.get("$ref")).startswith("#/"):
        inner.append(at(root, tuple(str(reference).split("/")[1:])))
    return kinds.union(*(_types_in(each, root, seen) for each in inner))


def _listed(schema: Body, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []
