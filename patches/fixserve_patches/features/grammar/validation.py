"""Checks a reply for the keywords that were relaxed, or against a whole schema.

It does so in a process of its own, since a client's pattern can take forever.
"""

import asyncio
import json
import os
import re
import string
import sys
from contextlib import suppress
from typing import Any

_TIMEOUT_SECONDS = 5
_NICENESS = 5
_SHORT = 2**16
_MAY_TAKE_LONG = re.compile(r'"(pattern|patternProperties|\$ref|\$dynamicRef|uniqueItems)":')
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_SIGNS = f"{string.punctuation} "
_CHECKED = ("pattern", "minLength", "maxLength", "minItems", "maxItems")
# These lead to a relaxed keyword, or tell which branch of a union a value belongs to.
_STRUCTURE = ["properties", "additionalProperties", "items", "prefixItems", "allOf", "anyOf"]
_STRUCTURE += ["$ref", "type", "const", "enum"]


class UncheckedError(Exception):
    """The check could not run."""


async def violation(relaxed: Any, text: str) -> str | None:
    """Which relaxed keyword `text` breaks, without quoting it. Text that is no JSON breaks none."""
    if not any(f'"x-{name}"' in json.dumps(relaxed) for name in _CHECKED):
        return None
    return await _in_a_process("relaxed", relaxed, text)


async def misfit(schema: Any, keywords: list[str] | None, text: str) -> str | None:
    """As `violation`, for a schema as the client gave it. With no `keywords`, all count."""
    if len(text) > _SHORT or _MAY_TAKE_LONG.search(json.dumps(schema)):
        return await _in_a_process("given", schema, keywords, text)
    try:
        return await asyncio.to_thread(_find_misfit, schema, keywords, text)
    except Exception:
        raise UncheckedError("the schema cannot be applied") from None


async def _in_a_process(*question: Any) -> str | None:
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            sys.executable, __file__, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
        )
    except OSError as error:
        raise UncheckedError(f"its process did not start ({error.strerror})") from None
    try:
        asked = process.communicate(json.dumps(question).encode())
        output, _ = await asyncio.wait_for(asked, _TIMEOUT_SECONDS)
        found: str | None = json.loads(output)
    except asyncio.TimeoutError:
        raise UncheckedError(f"it took over {_TIMEOUT_SECONDS} s") from None
    except ValueError:
        raise UncheckedError("the schema cannot be applied") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    return found


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Any:
    import jsonschema
    import regress

    # The older syntax would take these too, but it reads a `\p{Han}` or `\Z` as plain letters.
    spelled = _ESCAPE.sub(lambda e: e[0] if e[1] not in _SIGNS else f"\\x{ord(e[1]):02X}", pattern)
    if isinstance(value, str) and regress.Regex(spelled, "u").find(value) is None:
        yield jsonschema.ValidationError("pattern")


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Any:
    import jsonschema

    usual = jsonschema.Draft202012Validator.VALIDATORS
    keyword = usual["prefixItems" if isinstance(items, list) else "items"]
    return keyword(validator, items, value, schema)


def _is_due_to_relaxing(error: Any) -> bool:
    """For a union: some branch would fit but for its relaxed keywords."""
    if not error.context:
        return str(error.validator).startswith("x-")
    branches: dict[int, list[Any]] = {}
    for inner in error.context:
        branches.setdefault(inner.relative_schema_path[0], []).append(inner)
    return any(all(map(_is_due_to_relaxing, errors)) for errors in branches.values())


def _find(schema: Any, text: str) -> str | None:
    import jsonschema
    import referencing

    try:
        value = json.loads(text)
    except ValueError:
        return None
    usual: dict[str, Any] = jsonschema.Draft202012Validator.VALIDATORS
    keywords = {name: usual[name] for name in _STRUCTURE} | {"oneOf": usual["anyOf"]}
    keywords |= {f"x-{name}": usual[name] for name in _CHECKED}
    keywords |= {"x-pattern": _pattern, "items": _items}
    kind = jsonschema.validators.create({}, keywords)
    # A `$schema` would bring the usual keywords back. With an empty registry, no $ref is fetched.
    plain = json.loads(json.dumps(schema), object_hook=_without_dialect)
    errors = kind(plain, registry=referencing.Registry()).iter_errors(value)
    if (error := next(filter(_is_due_to_relaxing, errors), None)) is None:
        return None
    while error.context:
        error = next(filter(_is_due_to_relaxing, error.context))
    keyword = str(error.validator).removeprefix("x-")
    return f"{error.json_path} breaks {keyword} {json.dumps(error.validator_value)[:80]}"


def _find_misfit(schema: Any, keywords: list[str] | None, text: str) -> str | None:
    import jsonschema
    import referencing

    try:
        value = json.loads(text)
    except ValueError:
        return None
    own = {"pattern": _pattern, "items": _items}
    kind = jsonschema.validators.extend(jsonschema.Draft202012Validator, own)  # type: ignore[no-untyped-call]
    plain = json.loads(json.dumps(schema), object_hook=_without_dialect)
    errors = list(kind(plain, registry=referencing.Registry()).iter_errors(value))
    for error in errors:
        if keywords is None or set(keywords) & set(error.absolute_schema_path):
            return f"{error.json_path} breaks {error.validator}"
        errors += error.context
    return None


def _without_dialect(node: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in node.items() if k != "$schema" or not isinstance(v, str)}


if __name__ == "__main__":
    import signal

    os.nice(_NICENESS)
    signal.alarm(2 * _TIMEOUT_SECONDS)  # in case the gateway is gone by then
    form, *arguments = json.load(sys.stdin)
    print(json.dumps(_find(*arguments) if form == "relaxed" else _find_misfit(*arguments)))
