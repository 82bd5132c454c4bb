"""Gives an argument the type that its tool's schema names."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from fixserve.protocol.paths import Body, at

ITEM = "item"
_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
    str: "string",
}
# Templates that print a value with Python's `str` teach the model these.
_WORDS = {"true": "true", "false": "false", "none": "null", "null": "null"}
_LONGEST_WORD = len("-Infinity")
_STARTS_OF_JSON = "[{-0123456789"
_MAX_LITERAL_LENGTH = 2**16
# Far below Python's limit on recursion, so that a call can be encoded from any stack.
_MAX_DEPTH = 256
# Tools also name their types as Gemini, Python or SQL do, and the servers' parsers accept that.
_TYPE_NAMES = {
    "string": re.compile(r"str|string|text|varchar|char|enum"),
    "integer": re.compile(r"integer|u?int\d*|long|short|unsigned.*"),
    "number": re.compile(r"num|number|numeric|float\d*|double|decimal"),
    "boolean": re.compile(r"bool|boolean|binary"),
    "array": re.compile(r"arr|array|(list|tuple|array)[\[<].*|list|tuple"),
    "object": re.compile(r"object|dict(\[.*)?|dictionary"),
    "null": re.compile(r"null|none"),
}


def check_encodable(value: Any) -> None:
    """Raise ValueError or TypeError unless the value can be sent as JSON."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        objects = (each.values() for each in level if isinstance(each, dict))
        lists = (each for each in level if isinstance(each, list))
        level = [item for container in (*objects, *lists) for item in container]
        if not level:
            json.dumps(value, allow_nan=False)
            return
    raise ValueError("the value is nested too deeply")


def typed(text: str, parameters: Any, name: str) -> Any:
    """Return the value of an argument that was written as plain text, typed by its schema.

    A value that does not fit the schema stays as it was written.
    """
    allowed = types_of(parameters, name)
    if allowed == {"string"}:
        return text
    try:
        value = _value_of(text.strip(), is_loose="string" not in allowed)
        check_encodable(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    is_whole_float = type(value) is float and value.is_integer() and abs(value) < 2**53
    if is_whole_float and "integer" in allowed:
        value = int(value)
    return value if fits(value, allowed) and not isinstance(value, str) else text


def stays_text(start: str, allowed: set[str]) -> bool:
    """Return whether `typed` leaves each value that has this start as it was written."""
    if allowed == {"string"}:
        return True
    visible = start.strip()
    return len(visible) > _LONGEST_WORD and visible[0] not in _STARTS_OF_JSON


def fits(value: Any, allowed: set[str]) -> bool:
    """Return whether a value has one of these types. An empty set allows any."""
    kind = _TYPES[type(value)]
    return not allowed or kind in allowed or (kind == "integer" and "number" in allowed)


def fit_the_outline(arguments: Body, parameters: Any) -> bool:
    """Return whether arguments have the names, the types and the choices that a schema lists."""
    properties = at(parameters, ("properties",))
    if not isinstance(properties, dict):
        return True
    if any(str(name) not in arguments for name in _listed(parameters, "required")):
        return False
    for name, value in arguments.items():
        if name not in properties and not parameters.get("additionalProperties"):
            return False
        choices = at(properties, (name, "enum"))
        if isinstance(choices, list) and value not in choices:
            return False
        if not fits(value, types_of(parameters, name)):
            return False
    return True


def better_value(ours: Any, servers: Any, allowed: set[str]) -> Any:
    """Choose between our reading of an argument and that of the server's own parser.

    The server's type stands, unless it breaks the schema where ours does not. Of two values of one
    type ours is kept, since some parsers strip a string or end it early.
    """
    if type(ours) is type(servers):
        return ours
    if isinstance(ours, str) and isinstance(servers, bool) and allowed:
        return ours  # Some parsers take every word but "true" for false.
    return servers if fits(servers, allowed) or not fits(ours, allowed) else ours


def _value_of(text: str, *, is_loose: bool) -> Any:
    """Parse JSON. If it `is_loose`, also take words in any case, and Python's lists and dicts."""
    word = text.lower() if is_loose else text
    try:
        return json.loads(_WORDS.get(word, text), strict=False)
    except ValueError:
        if text == "None":
            return None
        if not (is_loose and text.startswith(("[", "{")) and len(text) < _MAX_LITERAL_LENGTH):
            raise
    with warnings.catch_warnings():  # they would quote the text
        warnings.simplefilter("ignore")
        return json.loads(json.dumps(ast.literal_eval(text)))


def retyped(arguments: Body, parameters: Any) -> dict[str, Any]:
    """Type the arguments that were written as JSON, where a model may put any value in quotes."""
    result = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, str):
            allowed = types_of(parameters, name)
            if allowed and "string" not in allowed:
                result[name] = typed(value, parameters, name)
    return result


def types_of(parameters: Any, name: str) -> set[str]:
    """Return the JSON types that an argument may have, or none if the schema does not say."""
    kinds: set[str] = set()
    for schema in _schemas_of(parameters, name):
        named = schema.get("type") or []
        type_names = named if isinstance(named, list) else [named]
        for type_name in type_names:
            kind = _json_type(str(type_name))
            if kind is None:
                return set()
            kinds.add(kind)
        values = list(_listed(schema, "enum"))
        if "const" in schema:
            values.append(schema["const"])
        kinds.update(_TYPES[type(value)] for value in values)
        if schema.get("nullable") is True and (named or values):
            kinds.add("null")
    return kinds


def parameters_within(parameters: Any, name: str) -> Body:
    """Return the schema of an argument's own members. The items of a list are the member `item`."""
    schemas = list(_schemas_of(parameters, name))
    items = [{"properties": {ITEM: each["items"]}} for each in schemas if "items" in each]
    definitions = {key: at(parameters, (key,)) for key in ("$defs", "definitions")}
    return {"anyOf": [*schemas, *items], **definitions}


def _schemas_of(parameters: Any, name: str) -> Iterator[Body]:
    """Yield each schema that may describe an argument."""
    objects = _alternatives(parameters, parameters)
    properties = [at(each, ("properties", name)) for each in objects]
    declared = [schema for schema in properties if schema is not None]
    if not declared:
        declared = [each.get("additionalProperties") for each in objects]
    for schema in declared:
        yield from _alternatives(schema, parameters)


def _json_type(type_name: str) -> str | None:
    spelling = type_name.strip().lower()
    return next((kind for kind, names in _TYPE_NAMES.items() if names.fullmatch(spelling)), None)


def _alternatives(schema: Any, root: Any) -> list[Body]:
    """Return a schema, and all that it leads to through unions and references."""
    found: dict[int, Body] = {}
    todo = [schema]
    while todo:
        node = todo.pop()
        if not isinstance(node, dict) or id(node) in found:
            continue
        found[id(node)] = node
        for key in ("anyOf", "oneOf", "allOf"):
            todo += _listed(node, key)
        reference = str(node.get("$ref"))
        if reference.startswith("#"):
            steps = reference.split("/")[1:]
            path = tuple(step.replace("~1", "/").replace("~0", "~") for step in steps)
            todo.append(at(root, path))
    return list(found.values())


def _listed(schema: Body, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []
