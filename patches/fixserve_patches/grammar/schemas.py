"""Rewrites the large bounds of a JSON schema so that llama.cpp can make a grammar of it."""

import re
from typing import Any

from fixserve_patches.grammar.bounds import BLOCK, MAX_BOUND, NATIVE_LIMIT

# The converter wraps a bound in a few rules of its own, which count towards the parser's limit.
_LARGE = NATIVE_LIMIT - 5
_ONE_SCHEMA = ("items", "additionalProperties", "additionalItems", "not", "if", "then", "else")
_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_BOUNDS = (("minLength", "maxLength"), ("minItems", "maxItems"))
# The converter matches a pattern against the JSON text, so this is one character as JSON has it.
_JSON_CHARACTER = r'([^"\\\x7F\x00-\x1F]|[\\](["\\bfnrt]|u[0-9a-fA-F]{4}))'
_PATTERN_TOKEN = re.compile(
    r"""\{(?P<low>[0-9]{0,9})(?P<comma>,)?(?P<high>[0-9]{0,9})\}
      | \[(?:\\.|[^\]\\])*\] | \\u[0-9a-fA-F]{4} | \\x[0-9a-fA-F]{2} | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_MAX_PATTERN_LENGTH = 100_000


class Rewriter:
    """`relaxed` says afterwards whether a reply has to be checked against the original.

    A tool's schema is also shown to the model, and its strings may not be written as JSON. So
    there a bound is only relaxed, and stays readable under a name that the converter ignores.
    """

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact
        self.relaxed = False

    def rewrite(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        new = dict(schema)
        for key, value in schema.items():
            if key in _LISTS and isinstance(value, list):
                new[key] = [self.rewrite(item) for item in value]
            elif key in _ONE_SCHEMA:
                new[key] = self.rewrite(value)
            elif key in _NAMED and isinstance(value, dict):
                new[key] = {name: self.rewrite(item) for name, item in value.items()}
        if isinstance(new.get("pattern"), str):
            self._rewrite_pattern(new)
        for low, high in _BOUNDS:
            if _is_large(new.get(low)) or _is_large(new.get(high)):
                self._rewrite_bound(new, low, high)
        return new

    def _rewrite_pattern(self, schema: dict[str, Any]) -> None:
        if (expanded := _expand_pattern(schema["pattern"])) == schema["pattern"]:
            return
        if self._exact and expanded is not None:
            schema["pattern"] = expanded
        else:
            self._relax(schema, "pattern")

    def _rewrite_bound(self, schema: dict[str, Any], low_key: str, high_key: str) -> None:
        low, high = schema.get(low_key, 0), schema.get(high_key)
        plain = schema.get("type") == "string" and not {"pattern", "format"} & schema.keys()
        whole = type(low) is int and type(high or 0) is int
        if self._exact and plain and whole and low_key == "minLength" and _can_count(low, high):
            schema["pattern"] = f"^{_repeated(_JSON_CHARACTER, low, high)}$"
            schema.pop(low_key, None)
            schema.pop(high_key, None)
            return
        for key in (low_key, high_key):
            if _is_large(schema.get(key)):
                self._relax(schema, key)

    def _relax(self, schema: dict[str, Any], key: str) -> None:
        schema[f"x-{key}"] = schema.pop(key)
        self.relaxed = True


def _is_large(bound: object) -> bool:
    return isinstance(bound, (int, float)) and bound >= _LARGE


def _can_count(low: int, high: int | None) -> bool:
    return 0 <= low <= (MAX_BOUND if high is None else high) <= MAX_BOUND


def _expand_pattern(pattern: str) -> str | None:
    """None if a bound in it is beyond rewriting."""
    pieces: list[str] = []
    opened: list[int] = []
    item_start = 0
    for token in _PATTERN_TOKEN.finditer(pattern):
        text = token.group()
        if token["low"] is None:
            item_start = opened.pop() if text == ")" and opened else len(pieces)
            opened += [len(pieces)] * (text == "(")
        else:
            low = int(token["low"] or 0)
            high = int(token["high"]) if token["high"] else None if token["comma"] else low
            if _is_large(max(low, high or 0)):
                item = "".join(pieces[item_start:])
                if not _can_count(low, high) or max(len(item), len(pattern)) > _MAX_PATTERN_LENGTH:
                    return None
                del pieces[item_start:]
                text = _repeated(f"({item})", low, high)
        pieces.append(text)
    return "".join(pieces)


def _repeated(item: str, low: int, high: int | None) -> str:
    """The converter gives each repeated group a rule of its own, so blocks of it can be counted."""

    def times(what: str, least: int, most: int) -> str:
        return f"{what}{{{least},{most}}}" if most else ""

    block = f"({item}{{{BLOCK}}})"
    blocks, left = divmod(low, BLOCK)
    required = times(block, blocks, blocks) + times(item, left, left)
    if high is None:
        return f"({required}{item}*)"
    blocks, left = divmod(high - low, BLOCK)
    if not blocks:
        return f"({required}{times(item, 0, left)})"
    fewer = times(block, 0, blocks - 1) + times(item, 0, BLOCK - 1)
    return f"({required}({fewer}|{times(block, blocks, blocks)}{times(item, 0, left)}))"
