"""Takes from a tool's schema what keeps llama.cpp from compiling it.

A keyword stays readable for the model, under a name that the converter ignores.
"""

import json
import re
from contextlib import suppress
from typing import Any

from fixserve_patches.shared.grammar.schema_limits import (
    MAX_DEPTH,
    SchemaLimitError,
    check_limits,
    is_within_limits,
)
from fixserve_patches.shared.grammar.schemas import RELAXED, with_subschemas
from fixserve_patches.shared.grammar.unions import without_doubling

_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LISTS = ("enum", "anyOf", "oneOf", "allOf", "required", "prefixItems")
_DEFINITION = re.compile(r"#/(\$defs|definitions)/([^/~%]+)")


def loosened(schema: Any, root: Any = None) -> Any:
    """Return a copy in which each keyword that llama.cpp may fail on is relaxed."""
    if not isinstance(schema, dict):  # such as true, for any value
        return {}
    root = schema if root is None else root
    kept = with_subschemas(schema, lambda part: loosened(part, root))
    return {
        key if _compiles(key, value, root) else RELAXED + key: value for key, value in kept.items()
    }


def _compiles(key: str, value: Any, root: dict[str, Any]) -> bool:
    if key == "type":
        return bool(value) and all(kind in _TYPES for kind in _listed(value))
    if key == "$ref":
        with suppress(KeyError, TypeError):
            found = _DEFINITION.fullmatch(value)
            return found is not None and found[2] in root[found[1]]
        return False
    if key in _COUNTS:
        return type(value) is int and value >= 0
    if key in _LIMITS:
        return type(value) in (int, float)
    if key in _LISTS:
        return isinstance(value, list) and (bool(value) or key == "required")
    if key == "properties":
        return isinstance(value, dict)
    if key == "format":
        return isinstance(value, str)
    return key != "pattern"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def names_only(schema: Any) -> dict[str, Any]:
    """Return a schema that enforces only the names and plain types of the arguments.

    The calls of some templates are parsed by those.
    """
    given = schema if isinstance(schema, dict) else {}
    result: dict[str, Any] = {"type": "object"}
    properties = given.get("properties")
    if properties and isinstance(properties, dict):
        required = _listed(given.get("required"))
        result["properties"] = {name: _plain(part) for name, part in properties.items()}
        result["required"] = [name for name in properties if name in required]
    for key in ("$defs", "definitions"):
        if key in given:
            result[RELAXED + key] = given[key]
    return result


def within_limits(schema: Any, max_depth: int = MAX_DEPTH) -> Any:
    """Return the schema, or past a limit a harmless form in which the model can read it all."""
    if is_within_limits(schema, max_depth):
        with suppress(SchemaLimitError):
            merged = without_doubling(schema)
            if merged is not schema:
                check_limits(merged, max_depth)
            return merged
    plain = names_only(json.loads(json.dumps(schema), object_hook=_without_reference))
    if is_within_limits(plain):
        return plain
    return {"type": "object", f"{RELAXED}schema": json.dumps(schema, ensure_ascii=False)}


def _without_reference(node: dict[str, Any]) -> dict[str, Any]:
    """Relax a `$ref`, which some builds follow even under a keyword that they ignore."""
    return {RELAXED + key if key == "$ref" else key: value for key, value in node.items()}


def _plain(schema: Any) -> dict[str, Any]:
    """Relax all keywords of a schema but its description and a simple type."""
    given = schema if isinstance(schema, dict) else {}
    stays = ("description", "type") if given.get("type") in _TYPES else ("description",)
    return {key if key in stays else RELAXED + key: value for key, value in given.items()}
