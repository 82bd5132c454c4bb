"""The shapes that arguments have in the tools of coding agents and MCP servers."""

from typing import Any

_TEXT = {"type": "string"}
_DEFINITIONS = {
    "Range": {"type": "object", "properties": {"line": {"type": "integer"}}},
    "Node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}},
}

# A grammar may leave out these keywords.
_UNENFORCED: dict[str, Any] = {
    "capped number": {"type": "number", "minimum": 10**30, "maximum": 10**31},
    "negation": _TEXT | {"not": {"const": ""}},
    "draft 3": _TEXT | {"required": True},
    "set": {"type": "array", "items": _TEXT, "uniqueItems": True, "maxItems": 2},
}
# Every build of llama.cpp makes a grammar of these.
PLAIN: dict[str, Any] = {
    "text": _TEXT | {"description": "The file's path"},
    "short text": _TEXT | {"maxLength": 40},
    "choice": _TEXT | {"enum": ["low", "high"], "default": "low"},
    "constant": {"const": "on"},
    "switch": {"type": "boolean", "default": False},
    "count": {"type": "integer", "minimum": 1, "maximum": 600000},
    "safe integer": {"type": "integer", "exclusiveMinimum": 0, "maximum": 2**53 - 1},
    **_UNENFORCED,
    "optional": {"anyOf": [_TEXT, {"type": "null"}], "default": None},
    "two types": {"type": ["string", "null"]},
    "address": _TEXT | {"format": "uri"},
    "map": {"type": "object", "propertyNames": _TEXT, "additionalProperties": _TEXT},
    "reference": {"$ref": "#/$defs/Range"},
    "recursion": {"$ref": "#/$defs/Node"},
    "letters": _TEXT | {"pattern": "^[a-z]*$"},
}
# Builds up to 9222 drop the whole grammar over these, or allow no right value.
LOSING: dict[str, Any] = {
    "long text": _TEXT | {"maxLength": 524288},
    "long list": {"type": "array", "items": {"enum": [1]}, "maxItems": 5000},
    "digits": _TEXT | {"pattern": r"^\d*(\.\d+)?$"},
    "unicode class": _TEXT | {"pattern": r"^[\p{L}_]*$"},
    "named group": _TEXT | {"pattern": r"^(?<n>\S*)$"},
    "empty choice": _TEXT | {"enum": []},
    "empty union": {"anyOf": []},
}
# One server or another fails the request for these.
AWKWARD: dict[str, Any] = {
    "lookahead": _TEXT | {"pattern": r"^(?!\.)[a-z.]*$"},
    "unanchored": _TEXT | {"pattern": "[a-z]*"},
    "lazy": _TEXT | {"pattern": "^(?:[a-z]*?)$"},
    "broken pattern": _TEXT | {"pattern": "^[a-z$"},
    "anything": True,
    "no type": {"description": "Any value"},
    "unknown type": {"type": "any"},
    "only a negation": {"not": {}},
    "list of anything": {"type": "array", "items": True},
    "lost reference": {"$ref": "#/components/schemas/Issue"},
    "reference to the whole": {"anyOf": [_TEXT, {"$ref": "#"}]},
    "bound as text": _TEXT | {"maxLength": "40"},
    "draft 4": {"type": "integer", "minimum": 0, "exclusiveMinimum": True},
    "null bound": {"type": "array", "items": _TEXT, "maxItems": None},
}
_UNSATISFIABLE = (LOSING["empty choice"], LOSING["empty union"], AWKWARD["lost reference"])


def parameters(*arguments: Any) -> dict[str, Any]:
    """Return the schema of a tool that requires an argument of each of these shapes."""
    properties = dict(zip("abcdefgh", arguments, strict=False))
    schema: dict[str, Any] = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    if "#/$defs" in str(arguments):
        schema["$defs"] = _DEFINITIONS
    return schema


def has_hard_argument(schema: dict[str, Any]) -> bool:
    """Return whether an argument has a shape that some bare server makes no grammar of."""
    hard = [*LOSING.values(), *AWKWARD.values()]
    return any(shape in hard for shape in schema["properties"].values())


def enforced_part(schema: dict[str, Any]) -> dict[str, Any]:
    """Return what every server's grammar has to enforce of a schema that `parameters` made.

    Of an argument whose shape is broken, or beyond a grammar, that is only the type. If no value
    fits an argument, no grammar can be made of the schema, and any object will do.
    """
    if any(shape in _UNSATISFIABLE for shape in schema.get("properties", {}).values()):
        return {"type": "object"}
    beyond_a_grammar = [*_UNENFORCED.values(), *LOSING.values(), *AWKWARD.values()]
    properties = {
        name: _only_the_type(shape) if shape in beyond_a_grammar else shape
        for name, shape in schema.get("properties", {}).items()
    }
    return schema | {"properties": properties}


def _only_the_type(shape: Any) -> dict[str, Any]:
    kind = shape.get("type") if isinstance(shape, dict) else None
    return {} if kind in (None, "any") else {"type": kind}
