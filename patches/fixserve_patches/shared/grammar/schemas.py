"""Rewrites the large bounds of a JSON schema so that llama.cpp can make a grammar of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fixserve_patches.shared.grammar import patterns
from fixserve_patches.shared.grammar.rules import MAX_SYMBOLS

# A keyword is relaxed by giving it this prefix. The model can still read it, but no grammar has it.
RELAXED = "x-"

# The converter reads no other subschemas.
_ONE_SCHEMA = ("items", "additionalProperties")
_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_NAMED = ("properties", "$defs", "definitions")
_BOUNDS = (("minLength", "maxLength"), ("minItems", "maxItems"))
# The converter matches a pattern against the JSON text, so this is one character as JSON has it.
_JSON_CHARACTER = r'([^"\\\x7F\x00-\x1F]|[\\](["\\bfnrt]|u[0-9a-fA-F]{4}))'


def with_subschemas(schema: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """Return a copy in which `change` has been applied to each direct subschema."""
    new = dict(schema)
    for key, value in schema.items():
        if key in _LISTS and isinstance(value, list):
            new[key] = [change(item) for item in value]
        elif key in _ONE_SCHEMA and not (key == "additionalProperties" and type(value) is bool):
            new[key] = change(value)
        elif key in _NAMED and isinstance(value, dict):
            new[key] = {name: change(item) for name, item in value.items()}
    return new


@dataclass
class Room:
    """The budget that is left for one request's schemas. Past it, bounds and patterns are relaxed.

    `characters` are those of patterns, as read and as written. `symbols` are those of the grammar.
    """

    characters: int = 400_000
    symbols: int = MAX_SYMBOLS


class Rewriter:
    """Rewrites one schema. If it has `relaxed` any of it, a reply has to be checked.

    A tool's schema is also shown to the model, and its strings may not be written as JSON. So
    there a bound is only relaxed, and stays readable under a name that the converter ignores.
    If it `found_danger`, the server must not see the schema as it came.
    """

    def __init__(self, *, exact: bool, room: Room | None = None) -> None:
        self._exact = exact
        self._room = room or Room()
        self.relaxed = False
        self.found_danger = False

    def rewrite(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        new = with_subschemas(schema, self.rewrite)
        for key in ("enum", "anyOf", "oneOf"):
            if new.get(key) == [] and not self._exact:  # older builds then allow no value at all
                self._relax(new, key)
        if isinstance(new.get("pattern"), str):
            self._rewrite_pattern(new)
        for low, high in _BOUNDS:
            if patterns.is_large(new.get(low)) or patterns.is_large(new.get(high)):
                self._rewrite_bound(new, low, high)
            for key in (low, high):
                count = new.get(key)
                if isinstance(count, (int, float)) and not self._reserve(count):
                    self._relax_danger(new, key)
        return new

    def _rewrite_pattern(self, schema: dict[str, Any]) -> None:
        given = schema["pattern"]
        self._room.characters -= len(given)
        if self._room.characters < 0 or not patterns.is_safe(given):
            self._relax_danger(schema, "pattern")
            return
        plain = patterns.plain_escapes(given)
        expanded = None if plain is None else patterns.expand_pattern(plain)
        self._room.characters -= len(expanded or "")
        if not self._reserve(patterns.spelled_out_size(given if expanded is None else expanded)):
            self._relax_danger(schema, "pattern")
        elif expanded is not None and (self._exact or expanded == plain):
            schema["pattern"] = expanded
        else:
            self._relax(schema, "pattern")

    def _reserve(self, symbols: float) -> bool:
        """Reserve room for more symbols in the grammar, and return whether there was enough."""
        if not 0 <= symbols <= self._room.symbols:
            return False
        self._room.symbols -= int(symbols)
        return True

    def _rewrite_bound(self, schema: dict[str, Any], low_key: str, high_key: str) -> None:
        """Turn a string's large bounds on length into a pattern. Relax any other large bound."""
        low = schema.get(low_key, 0)
        high = schema.get(high_key)
        is_string_length = low_key == "minLength" and schema.get("type") == "string"
        is_plain = is_string_length and "pattern" not in schema and "format" not in schema
        are_integers = type(low) is int and type(high or 0) is int
        if self._exact and is_plain and are_integers and patterns.can_count(low, high):
            pattern = patterns.repeated(_JSON_CHARACTER, low, high)
            if self._reserve(patterns.spelled_out_size(pattern)):
                schema["pattern"] = f"^{pattern}$"
                schema.pop(low_key, None)
                schema.pop(high_key, None)
                return
        for key in (low_key, high_key):
            if patterns.is_large(schema.get(key)):
                self._relax(schema, key)

    def _relax(self, schema: dict[str, Any], key: str) -> None:
        schema[RELAXED + key] = schema.pop(key)
        self.relaxed = True

    def _relax_danger(self, schema: dict[str, Any], key: str) -> None:
        self._relax(schema, key)
        self.found_danger = True
