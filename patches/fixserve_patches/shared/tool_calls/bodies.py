"""Reads what stands between the tags of a call, in each family's way."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from fixserve.protocol.paths import at
from fixserve_patches.shared.tool_calls.arguments import retyped, typed
from fixserve_patches.shared.tool_calls.cursor import Cursor, NoCallError
from fixserve_patches.shared.tool_calls.objects import parsed, read_gemma, read_json
from fixserve_patches.shared.tool_calls.syntax import ParsedCall, Schemas

_NAME = re.compile(r"[\w.:/-]{1,256}")
_KEY = re.compile(r"[^<>\n]{1,256}")
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "id", "type")
# The JSON of a call begins with one of these. Outside tags, the arguments may not come first.
_FIRST_KEYS_UNFRAMED = [f'"{key}"' for key in _OTHER_KEYS]
_FIRST_KEYS = [f'"{key}"' for key in (*_OTHER_KEYS, *_ARGUMENT_KEYS)]
_CLOSING = "</tool_call>"
FUNCTION_TAG = "<function="
_QWEN_VALUE_END = re.compile(r"</parameter>(?=\s*(?:<parameter=|</function>|</tool_call>|\Z))")
_QWEN_LAST_TAGS = re.compile(r"(?=\n</function>\s{0,9}</tool_call>\s{0,9}\Z)")
_GLM_VALUE_END = re.compile(r"</arg_value>(?=\s*(?:<arg_key>|</tool_call>|\Z))")


@dataclass
class FoundCalls:
    """The calls in one pair of tags, the `family` of their syntax, and the `slips` in it."""

    family: str
    calls: list[ParsedCall]
    slips: list[str] = field(default_factory=list)


def read_body(cursor: Cursor, tools: Schemas, *, is_framed: bool) -> FoundCalls:
    """Read a call at the cursor, or raise NoCallError.

    It `is_framed` if an opening tag came before it. Otherwise only the name of one of the `tools`
    makes text a call.
    """
    if cursor.sees("{") or (is_framed and cursor.sees("[")):
        return _json(cursor, tools, is_framed)
    prefix = cursor.takes(FUNCTION_TAG, "call:")
    if not (is_framed or cursor.sees(*tools)):
        raise NoCallError
    name = cursor.word(_NAME)
    if not (is_framed or name in tools):
        raise NoCallError
    if prefix == "call:" and cursor.sees("{"):
        cursor.is_committed = True
        return FoundCalls("gemma", [_call(name, read_gemma(cursor), tools)])
    if prefix == FUNCTION_TAG:
        return _qwen(cursor, name, tools)
    if cursor.sees("<arg_key>") or (is_framed and name in tools and cursor.sees(_CLOSING)):
        return _glm(cursor, name, tools)
    identifier = cursor.word(_NAME) if cursor.takes("[CALL_ID]") else ""
    if cursor.takes("[ARGS]") or (is_framed and name in tools and cursor.sees("{")):
        found = _arguments_in_json(cursor, "mistral", name, tools)
        return FoundCalls(found.family, [replace(found.calls[0], id=identifier)], found.slips)
    raise NoCallError


def _call(name: object, arguments: object, tools: Schemas) -> ParsedCall:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise NoCallError
    return ParsedCall(name, retyped(arguments, tools.get(name)))


def _json_slips(*, is_raw: bool, has_arguments: bool = True) -> list[str]:
    slips = []
    if is_raw:
        slips.append("a raw newline in a string")
    if not has_arguments:
        slips.append("no arguments")
    return slips


def _arguments_in_json(cursor: Cursor, family: str, name: str, tools: Schemas) -> FoundCalls:
    cursor.is_committed = True
    if not cursor.sees("{"):
        raise NoCallError
    value, is_raw = read_json(cursor)
    return FoundCalls(family, [_call(name, value, tools)], _json_slips(is_raw=is_raw))


def _json(cursor: Cursor, tools: Schemas, is_framed: bool) -> FoundCalls:
    """Read an object with a name and arguments, or a list of such objects."""
    # The first key is checked before the rest is read, so that other JSON is not held back.
    start = cursor.place
    is_list = bool(cursor.takes("["))
    cursor.expect("{")
    first_keys = _FIRST_KEYS if is_framed else _FIRST_KEYS_UNFRAMED
    key = cursor.expect(*first_keys)
    cursor.expect(":")
    if not is_framed:
        values = ['"function"'] if key == '"type"' else [f'"{name}"' for name in tools]
        cursor.expect(*values)
    cursor.place = start
    cursor.is_committed = True
    value, is_raw = read_json(cursor)
    entries = value if is_list else [value]
    calls = [_from_object(entry, tools) for entry in entries]
    has_arguments = all(entry.keys() & _ARGUMENT_KEYS for entry in entries)
    slips = _json_slips(is_raw=is_raw, has_arguments=has_arguments)
    return FoundCalls("list" if is_list else "json", calls, slips)


def _from_object(entry: Any, tools: Schemas) -> ParsedCall:
    if not isinstance(entry, dict):
        raise NoCallError
    key = next((key for key in _ARGUMENT_KEYS if key in entry), None)
    # Other keys may be arguments in the wrong place, or show that this describes a tool.
    if key != "arguments" and entry.keys() - {key, *_OTHER_KEYS}:
        raise NoCallError
    arguments = entry.get(key)
    if arguments in (None, ""):
        arguments = {}
    elif isinstance(arguments, str):
        arguments = parsed(arguments)
    identifier = entry["id"] if isinstance(entry.get("id"), str) else ""
    return replace(_call(entry.get("name"), arguments, tools), id=identifier)


def _qwen(cursor: Cursor, name: str, tools: Schemas) -> FoundCalls:
    cursor.takes(">")
    if not cursor.sees("<parameter=", "</function>", _CLOSING, "{"):
        raise NoCallError
    cursor.is_committed = True
    if cursor.sees("{"):  # as Llama 3 may write it
        found = _arguments_in_json(cursor, "function", name, tools)
    else:
        found = FoundCalls("qwen", [ParsedCall(name, {})])
        while cursor.takes("<parameter="):
            key = cursor.word(_KEY).strip()
            cursor.expect(">")
            text = _qwen_value(cursor, found).removeprefix("\n").removesuffix("\n")
            found.calls[0].arguments[key] = typed(text, tools.get(name), key)
    if not cursor.takes("</function>"):
        found.slips.append("no </function>")
        if found.family == "qwen":
            _expect_no_more(cursor, found.calls[0], tools)
    return found


def _qwen_value(cursor: Cursor, found: FoundCalls) -> str:
    """Read one value. The last may lack its closing tag, which is then noted in `found`."""
    start = cursor.place
    try:
        return cursor.until(_QWEN_VALUE_END)
    except NoCallError:
        if cursor.is_cut or cursor.text.find("parameter", start, cursor.end) >= 0:
            raise
    cursor.place = start
    found.slips.append("no </parameter>")
    return cursor.until(_QWEN_LAST_TAGS)


def _glm(cursor: Cursor, name: str, tools: Schemas) -> FoundCalls:
    cursor.is_committed = True
    call = ParsedCall(name, {})
    while cursor.takes("<arg_key>"):
        key = cursor.word(_KEY).strip()
        cursor.expect("</arg_key>")
        cursor.expect("<arg_value>")
        call.arguments[key] = typed(cursor.until(_GLM_VALUE_END), tools.get(name), key)
    _expect_no_more(cursor, call, tools)
    return FoundCalls("glm", [call])


def _expect_no_more(cursor: Cursor, call: ParsedCall, tools: Schemas) -> None:
    """Raise NoCallError unless the call is complete.

    With no tag after the last argument, the model must have ended the reply by itself, and have
    given every required argument.
    """
    if cursor.sees(_CLOSING):
        return
    required = at(tools, (call.name, "required"))
    has_all = not isinstance(required, list) or all(str(key) in call.arguments for key in required)
    if not (cursor.is_at_the_end() and has_all) or cursor.is_cut:
        raise NoCallError
