"""Checks a reply against the tools, the `tool_choice` and the `response_format` of its request."""

import json
import re
from typing import Any

from jsonschema import Draft202012Validator

from fixserve_compat.differential.bodies import Body
from fixserve_compat.differential.meaning import Choice
from fixserve_compat.differential.tool_schemas import enforced_part, has_hard_argument

# What may be left of a JSON text that was cut inside a literal, a number or an escape.
_CUT_TOKEN = re.compile(r"t(ru?)?|f(a(ls?)?)?|n(ul?)?|-|\.|[eE][+-]?|\\?u[0-9a-fA-F]{0,4}|")


def forces_a_call(chat: Body) -> bool:
    """Return whether the request forces a tool call."""
    return bool(chat.get("tools")) and chat.get("tool_choice", "auto") != "auto"


def calls_fit(chat: Body, choice: Choice, release: str) -> bool:
    """Return whether each call names an offered tool and fits that tool's schema."""
    functions = [tool["function"] for tool in chat.get("tools") or ()]
    schemas = {function["name"]: function["parameters"] for function in functions}
    if chat.get("parallel_tool_calls") is False and len(choice.calls) > 1:
        return False
    if choice.calls and choice.stop_reason not in ("tool_calls", "length"):
        return False
    return all(
        call.name in schemas and _fits(call.parsed(), _enforced(chat, schemas[call.name], release))
        for call in choice.calls
    )


def _enforced(chat: Body, schema: Body, release: str) -> Body:
    """Return the part of a tool's schema that this server has to enforce."""
    # llama-cpp-python makes its own grammar for a named tool, and allows any object if that fails.
    is_named = isinstance(chat.get("tool_choice"), dict)
    if release.startswith("llama-cpp") and is_named and has_hard_argument(schema):
        return {"type": "object"}
    return enforced_part(schema)


def is_cut_call(chat: Body, choice: Choice) -> bool:
    """Return whether the text is the start of a call to an offered tool, which the limit cut."""
    if choice.stop_reason != "length":
        return False
    written = "".join(choice.text.split())
    # A template's own mark may come first.
    as_json = re.sub(r"^(\\_|<tool_call>)", "", written)
    for tool in chat["tools"]:
        name = tool["function"]["name"]
        if written.startswith(f"{name}("):
            return True
        opening = f'{{"name":"{name}","arguments":'
        if written and (as_json.startswith(opening) or opening.startswith(as_json)):
            return True
    return False


def text_fits(chat: Body, choice: Choice) -> bool:
    """Return whether the text fits the `response_format`, as far as the limit let it get."""
    wanted = chat["response_format"]
    schema = wanted["json_schema"]["schema"] if "json_schema" in wanted else {"type": "object"}
    try:
        value = json.loads(choice.text)
    except json.JSONDecodeError as error:
        return choice.stop_reason == "length" and _is_cut_object(error, schema)
    return _fits(value, enforced_part(schema))


def may_break_its_schema(chat: Body, release: str) -> bool:
    """Return whether the `response_format` has a keyword that this server's grammar leaves out."""
    schema = chat["response_format"]["json_schema"]["schema"]
    bounds_an_integer = any("maximum" in shape for shape in schema["properties"].values())
    if bounds_an_integer and release.startswith("llama-cpp"):
        return True
    return bool(enforced_part(schema) != schema)


def fits_whole_schema(chat: Body, text: str) -> bool:
    """Return whether a text fits every keyword of the `response_format`."""
    try:
        return _fits(json.loads(text), chat["response_format"]["json_schema"]["schema"])
    except json.JSONDecodeError:
        return False


def _is_cut_object(error: json.JSONDecodeError, schema: Body) -> bool:
    """Return whether the text is sound JSON up to its end, and opens with a right key."""
    rest = error.doc[error.pos :]
    if not (error.msg.startswith("Unterminated string") or _CUT_TOKEN.fullmatch(rest)):
        return False
    written = "".join(error.doc.split())
    openings = [f'{{"{key}":' for key in schema.get("properties", ())] or ["{"]
    return bool(error.doc) and any(
        written.startswith(opening) or opening.startswith(written) for opening in openings
    )


def _fits(value: Any, schema: Body) -> bool:
    return Draft202012Validator(schema).is_valid(value)
