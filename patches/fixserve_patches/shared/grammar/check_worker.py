"""A script that checks replies against schemas, with one question on each line of its input.

A client's pattern can take forever, and its references can recurse without end. So this process
limits its own memory and CPU time, and is free to die of either.
"""

import json
import re
import resource
import signal
import string
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import regress

_IDLE_SECONDS = 60

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_PUNCTUATION = f"{string.punctuation} "
_RELAXED = ("pattern", "minLength", "maxLength", "minItems", "maxItems")
# These lead to a relaxed keyword, or tell which branch of a union a value belongs to.
_STRUCTURE = (
    "properties",
    "additionalProperties",
    "items",
    "prefixItems",
    "allOf",
    "anyOf",
    "$ref",
    "type",
    "const",
    "enum",
)
# A keyword whose value makes no sense raises one of these.
_UNREADABLE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    re.error,
    jsonschema.exceptions.UnknownType,
    referencing.exceptions.Unresolvable,
)

Errors = Iterator[jsonschema.ValidationError]
Keyword = Callable[[Any, Any, Any, Any], Errors]

_STANDARD: dict[str, Any] = jsonschema.Draft202012Validator.VALIDATORS


def _as_hex_if_punctuation(escape: re.Match[str]) -> str:
    return f"\\x{ord(escape[1]):02X}" if escape[1] in _PUNCTUATION else escape[0]


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if not isinstance(value, str):
        return
    # Unicode mode refuses escaped punctuation such as `\-`. The older mode would take that, but it
    # reads a `\p{Han}` or `\Z` as plain letters.
    spelled = _ESCAPE.sub(_as_hex_if_punctuation, pattern)
    try:
        is_match = regress.Regex(spelled, "u").find(value) is not None
    except regress.RegressError:  # schemas that were made in Python have its syntax
        is_match = re.search(pattern, value) is not None
    if not is_match:
        yield jsonschema.ValidationError("pattern")


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Errors:
    keyword = _STANDARD["prefixItems" if isinstance(items, list) else "items"]
    yield from keyword(validator, items, value, schema)


def _multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> Errors:
    """Divide the numbers as they were written. As floats, 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError("multipleOf")


def _exclusive(name: str, inclusive: str) -> Keyword:
    """Return a keyword that also reads draft 4, where it is a switch for the inclusive bound."""

    def check(validator: Any, bound: Any, value: Any, schema: Any) -> Errors:
        if bound is not False:
            bound = schema[inclusive] if bound is True else bound
            yield from _STANDARD[name](validator, bound, value, schema)

    return check


def _type(validator: Any, kinds: Any, value: Any, schema: Any) -> Errors:
    if not (value is None and schema.get("nullable") is True):  # OpenAPI's way to allow null
        yield from _STANDARD["type"](validator, kinds, value, schema)


_ALL_KEYWORDS: dict[str, Keyword] = _STANDARD | {
    "pattern": _pattern,
    "items": _items,
    "multipleOf": _multiple_of,
    "exclusiveMinimum": _exclusive("exclusiveMinimum", "minimum"),
    "exclusiveMaximum": _exclusive("exclusiveMaximum", "maximum"),
    "type": _type,
}
_RELAXED_KEYWORDS = {
    **{name: _ALL_KEYWORDS[name] for name in _STRUCTURE},
    **{f"x-{name}": _ALL_KEYWORDS[name] for name in _RELAXED},
    "oneOf": _ALL_KEYWORDS["anyOf"],
}


def _once_for_each_value(keyword: Keyword) -> Keyword:
    """Cache a keyword's errors for each object and array.

    Otherwise each branch of a recursive union would check a nested value again, at every level.
    """
    known: dict[tuple[int, int], list[jsonschema.ValidationError]] = {}

    def check(validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
        if not isinstance(value, (dict, list)):
            return keyword(validator, wanted, value, schema)
        key = (id(schema), id(value))
        if key not in known:
            known[key] = list(keyword(validator, wanted, value, schema))
        # These are copies, since the validator adds its path to each.
        return map(jsonschema.ValidationError.create_from, known[key])

    return check


class _Check:
    """Applies some keywords of a schema. Those in `skipped` made no sense, and were passed over."""

    def __init__(self, keywords: dict[str, Keyword]) -> None:
        self.skipped: set[str] = set()
        keywords = keywords | {"$ref": _once_for_each_value(keywords["$ref"])}
        lenient = {name: self._lenient(name, keyword) for name, keyword in keywords.items()}
        self._validator = jsonschema.validators.create({}, lenient)

    def _lenient(self, name: str, keyword: Keyword) -> Keyword:
        def apply(validator: Any, wanted: Any, value: Any, schema: Any) -> Errors:
            try:
                yield from keyword(validator, wanted, value, schema) or ()
            except _UNREADABLE:
                self.skipped.add(name.removeprefix("x-"))

        return apply

    def errors(self, schema: Any, value: Any) -> Errors:
        # A `$schema` would bring the usual keywords back. An empty registry fetches no $ref.
        plain = json.loads(json.dumps(schema), object_hook=_without_dialect)
        errors: Errors = self._validator(plain, registry=referencing.Registry()).iter_errors(value)
        return errors


def _without_dialect(node: dict[str, Any]) -> dict[str, Any]:
    if isinstance(node.get("$schema"), str):
        del node["$schema"]
    return node


def _is_due_to_relaxing(error: Any) -> bool:
    """Return whether a relaxed keyword is to blame for an error.

    For a union that means that some branch would fit but for its relaxed keywords.
    """
    if not error.context:
        return str(error.validator).startswith("x-")
    branches: dict[int, list[Any]] = {}
    for inner in error.context:
        branches.setdefault(inner.relative_schema_path[0], []).append(inner)
    return any(all(map(_is_due_to_relaxing, errors)) for errors in branches.values())


def _relaxed_problem(errors: Errors) -> str | None:
    error = next(filter(_is_due_to_relaxing, errors), None)
    if error is None:
        return None
    while error.context:
        error = next(filter(_is_due_to_relaxing, error.context))
    keyword = str(error.validator).removeprefix("x-")
    return f"{error.json_path} breaks {keyword} {json.dumps(error.validator_value)[:80]}"


def _any_problem(errors: Errors) -> str | None:
    error = next(errors, None)
    return None if error is None else f"{error.json_path} breaks {error.validator}"


def answer(schema: Any, text: str, only_relaxed: bool) -> tuple[str | None, list[str]]:
    """Return what the text breaks, if anything, and the keywords that could not be applied."""
    try:
        value = json.loads(text)
    except ValueError:
        return None, []
    check = _Check(_RELAXED_KEYWORDS if only_relaxed else _ALL_KEYWORDS)
    errors = check.errors(schema, value)
    problem = _relaxed_problem(errors) if only_relaxed else _any_problem(errors)
    return problem, sorted(check.skipped)


def main(cpu_seconds: float, memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the reply
    with suppress(ValueError):  # macOS refuses it, so the gateway watches the size too
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    # The signals of these timers end the process, even inside native code.
    signal.alarm(_IDLE_SECONDS)
    for line in sys.stdin:
        signal.alarm(0)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        print(json.dumps(answer(*json.loads(line))), flush=True)
        signal.alarm(_IDLE_SECONDS)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
