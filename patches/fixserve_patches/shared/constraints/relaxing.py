"""Takes from a schema what llguidance cannot enforce."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fixserve.upstream import LazyModule
from fixserve_patches.shared.grammar.schema_limits import SchemaLimitError, check_limits
from fixserve_patches.shared.grammar.schemas import RELAXED, with_subschemas

llguidance: Any = LazyModule("llguidance")

# Enough for an indented object, and no room for a model that writes space without end.
_LAYOUT = {"x-guidance": {"whitespace_pattern": r"[ \t]{1,2}|\r?\n[ \t]{0,32}"}}
_STRUCTURE = {
    "properties",
    "additionalProperties",
    "items",
    "prefixItems",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "$defs",
    "definitions",
}
# llguidance tries each remainder, with no limit of its own. A million take a second.
MAX_DIVISOR = 100_000
# An agent sends the same schemas on each turn. Longer ones would take too much memory to keep.
_MAX_CACHED_SCHEMA = 2**15
_MAX_CACHED_KEYWORD = 2**10
# Each round gives up more keywords. These compile alone, and may fail beside others.
_ROUNDS: tuple[set[str], ...] = (
    set(),
    {"oneOf"},
    {
        "oneOf",
        "allOf",
        "pattern",
        "patternProperties",
        "format",
        "multipleOf",
        "minimum",
        "maximum",
        "minLength",
        "maxLength",
        "minItems",
        "maxItems",
        "minProperties",
        "maxProperties",
    },
)


class SchemaError(ValueError):
    """The schema is past a limit, no part of it can be enforced, or no value fits it."""


@dataclass(frozen=True)
class Relaxed:
    """A schema that llguidance compiles. If it `is_looser`, it enforces less than was asked."""

    schema: Any
    is_looser: bool


def json_rule(schema: Any) -> str:
    """Return the body of a Lark rule that matches JSON of this schema."""
    if isinstance(schema, dict):
        schema = {**schema, **_LAYOUT}
    return f"%json {json.dumps(schema)}"


def problem_in(grammar: str, vocabulary: object = None) -> str:
    """Return why llguidance cannot compile a grammar, or an empty string if it can."""
    message: str = llguidance.LLMatcher.validate_grammar(grammar, vocabulary)
    return message.partition("\n")[0].rpartition("JSON schema: ")[2][:200]


def relaxed(schema: Any) -> Relaxed:
    """Return as much of a schema as llguidance can enforce, or raise SchemaError."""
    text = json.dumps({} if schema is True else schema)
    return _relaxed(text) if len(text) > _MAX_CACHED_SCHEMA else _cached_relaxed(text)


def _relaxed(text: str) -> Relaxed:
    given = json.loads(text)
    if not isinstance(given, dict):
        raise SchemaError("it must be an object")
    try:
        check_limits(given)
    except SchemaLimitError as error:
        raise SchemaError(str(error)) from None
    schema = without_large_divisors(text) if "multipleOf" in text else given
    problem = problem_in(f"start: {json_rule(schema)}")
    if not problem:
        return Relaxed(schema, is_looser=schema != given)
    for given_up in _ROUNDS:
        if problem.startswith("Unsatisfiable"):
            break
        looser = _without(schema, given_up)
        problem = problem_in(f"start: {json_rule(looser)}")
        if not problem:
            return Relaxed(looser, is_looser=looser != given)
    raise SchemaError(problem)


_cached_relaxed = lru_cache(maxsize=256)(_relaxed)


def without_large_divisors(text: str) -> Any:
    """Parse a schema, and relax each `multipleOf` that would keep llguidance busy for long."""

    def relax(node: dict[str, Any]) -> dict[str, Any]:
        divisor = node.get("multipleOf")
        if isinstance(divisor, (int, float)) and abs(divisor) > MAX_DIVISOR:
            node[RELAXED + "multipleOf"] = node.pop("multipleOf")
        return node

    return json.loads(text, object_hook=relax)


def _without(schema: Any, given_up: set[str]) -> Any:
    """Return a copy with these keywords relaxed, and any other that does not compile alone."""
    if not isinstance(schema, dict):
        return schema
    kept = with_subschemas(schema, lambda part: _without(part, given_up))
    for key, value in list(kept.items()):
        if key in given_up or not (key in _STRUCTURE or _compiles(json.dumps({key: value}))):
            name = "anyOf" if key == "oneOf" and "anyOf" not in kept else RELAXED + key
            kept[name] = kept.pop(key)
    return kept


def _compiles(schema: str) -> bool:
    find_problem = problem_in if len(schema) > _MAX_CACHED_KEYWORD else _cached_problem_in
    return not find_problem(f"start: %json {schema}")


_cached_problem_in = lru_cache(maxsize=1024)(problem_in)
