"""The shapes that arguments have in the tools of coding agents and MCP servers."""

from typing import Any

_TEXT = {"type": "string"}
_DEFINITIONS = {
    "Range": {"type": "object", "properties": {"line": {"type": "integer"}}},
    "Node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}},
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
    # The server enforces none of these keywords.
    "capped number": {"type": "number", "minimum": 10**30, "maximum": 10**31},
    "negation": _TEXT | {"not": {"const": ""}},
    "draft 3": _TEXT | {"required": True},
    "set": {"type": "array", "items": _TEXT, "uniqueItems": True, "maxItems": 2},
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


def parameters(*arguments: Any) -> dict[str, Any]:
    """The schema of a tool that requires an argument of each of these shapes."""
    properties = dict(zip("abcdefgh", arguments, strict=False))
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
        **({"$defs": _DEFINITIONS} if "#/$defs" in str(arguments) else {}),
    }
