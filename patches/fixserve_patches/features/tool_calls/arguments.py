"""Gives an argument the type that its tool's schema names."""

import ast
import json
import warnings
from typing import Any

from fixserve.protocol.paths import Body, at

_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_TYPES |= {type(None): "null", str: "string"}
# Templates that print a value with Python's `str` teach the model these.
_WORDS = {"true": "true", "false": "false", "none": "null", "null": "null"}
_LONGEST_LITERAL = 2**16


def typed(text: str, parameters: Any, name: str) -> Any:
    """Of one that was written as plain text. A value that does not fit stays as it was written."""
    allowed = types_of(parameters, name)
    if allowed == {"string"}:
        return text
    try:
        value = _value_of(text.strip(), is_loose="string" not in allowed)
        json.dumps(value, allow_nan=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    if type(value) is float and "integer" in allowed and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    kind = _TYPES.get(type(value), "string")
    fits = not allowed or kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits and kind != "string" else text


def _value_of(text: str, *, is_loose: bool) -> Any:
    try:
        return json.loads(_WORDS.get(text.lower() if is_loose else text, text), strict=False)
    except ValueError:
        if text == "None":
            return None
        if not (is_loose and text.startswith(("[", "{")) and len(text) < _LONGEST_LITERAL):
            raise
    with warnings.catch_warnings():  # they would quote the text
        warnings.simplefilter("ignore")
        return json.loads(json.dumps(ast.literal_eval(text)))


def retyped(arguments: Body, parameters: Any) -> dict[str, Any]:
    """Of those that were written as JSON, where a model may put any value in quotes."""
    return {
        name: typed(value, parameters, name)
        if isinstance(value, str) and "string" not in (types_of(parameters, name) or {"string"})
        else value
        for name, value in arguments.items()
    }


def types_of(parameters: Any, name: str) -> set[str]:
    """Empty if the schema does not say."""
    objects = _alternatives(parameters, parameters)
    own = [found for each in objects if (found := at(each, ("properties", name))) is not None]
    own = own or [each.get("additionalProperties") for each in objects]
    kinds: set[str] = set()
    for schema in (schema for each in own for schema in _alternatives(each, parameters)):
        named = schema.get("type") or []
        kinds |= {*map(str, named)} if isinstance(named, list) else {str(named)}
        values = [*_listed(schema, "enum"), *([schema["const"]] if "const" in schema else [])]
        kinds |= {_TYPES[type(value)] for value in values}
        kinds |= {"null"} if schema.get("nullable") is True else set()
    return kinds


def _alternatives(schema: Any, root: Any) -> list[Body]:
    """The schema, and all that it leads to through unions and references."""
    found: dict[int, Body] = {}
    todo = [schema]
    while todo:
        if isinstance(each := todo.pop(), dict) and id(each) not in found:
            found[id(each)] = each
            todo += (inner for key in ("anyOf", "oneOf", "allOf") for inner in _listed(each, key))
            if (reference := str(each.get("$ref"))).startswith("#"):
                steps = (s.replace("~1", "/").replace("~0", "~") for s in reference.split("/")[1:])
                todo.append(at(root, tuple(steps)))
    return [*found.values()]


def _listed(schema: Body, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []
