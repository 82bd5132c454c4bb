"""Reads what stands between the tags of a call, in each family's way."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fixserve.protocol.paths import at
from fixserve_patches.shared.tool_calls.arguments import retyped
from fixserve_patches.shared.tool_calls.cursor import Cursor, NoCallError, ParsedCall
from fixserve_patches.shared.tool_calls.forms import KEY, NAME, Form
from fixserve_patches.shared.tool_calls.objects import QUOTE, ObjectReader, parsed
from fixserve_patches.shared.tool_calls.options import Schemas
from fixserve_patches.shared.tool_calls.raw_values import RawFrame
from fixserve_patches.shared.tool_calls.tagged import ArgumentTags, LooseEnd, TaggedReader

_NAME = re.compile(r"[\w.:/-]{1,256}")
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "id", "type")
_CLOSING = "</tool_call>"
FUNCTION_TAG = "<function="
_FUNCTION_END = "</function>"
_QWEN = ArgumentTags(
    head=Form(f"{FUNCTION_TAG}{NAME}>"),
    key=Form(f"<parameter={KEY}>"),
    value_end="</parameter>",
    ends=(Form(_FUNCTION_END), Form(_CLOSING)),
    padding=("\n", "\n"),
    last_tags=Form(_FUNCTION_END + _CLOSING),
)
_GLM = ArgumentTags(
    head=Form(f"<tool_call>{NAME}"),
    key=Form(f"<arg_key>{KEY}</arg_key><arg_value>"),
    value_end="</arg_value>",
    ends=(Form(_CLOSING),),
)
GEMMA_FRAME = RawFrame("<|tool_call>", "<tool_call|>", QUOTE)
TAGS_OF_FAMILIES = {"qwen": _QWEN, "glm": _GLM}


def _quoted(words: Sequence[str]) -> list[str]:
    return [f"{quote}{word}{quote}" for word in words for quote in "\"'"]


# The JSON of a call begins with one of these. Outside tags, the arguments may not come first.
_FIRST_KEYS_UNFRAMED = [f'"{key}"' for key in _OTHER_KEYS]
_FIRST_KEYS = [*_quoted([*_OTHER_KEYS, *_ARGUMENT_KEYS, "function"]), "name"]


@dataclass
class FoundCalls:
    """The calls in one pair of tags, the `family` of their syntax, and the `slips` in it.

    If they `are_untyped`, their values were plain text. The last of those is the `loose_end`.
    Calls in a `raw_frame` may go on in the same way.
    """

    family: str
    calls: list[ParsedCall]
    slips: list[str] = field(default_factory=list)
    are_untyped: bool = False
    loose_end: LooseEnd | None = None
    raw_frame: RawFrame | None = None

    def add(self, more: "FoundCalls") -> None:
        """Add the calls that follow within the same tags."""
        self.calls += more.calls
        self.slips += more.slips
        self.loose_end = more.loose_end or self.loose_end


def read_body(
    cursor: Cursor, tools: Schemas, *, is_framed: bool, loose_end: LooseEnd | None = None
) -> FoundCalls:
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
        found = arguments_in_json(cursor, "gemma", cursor.begin(name), tools)
        return replace(found, raw_frame=GEMMA_FRAME)
    if prefix == FUNCTION_TAG:
        return _qwen(cursor, name, tools, loose_end)
    if cursor.sees("<arg_key>") or (is_framed and name in tools and cursor.sees(_CLOSING)):
        found = tagged_arguments(cursor, "glm", _GLM, cursor.begin(name), tools, loose_end)
        _expect_no_more(cursor, found.calls[0], tools)
        return found
    identifier = cursor.word(_NAME) if cursor.takes("[CALL_ID]") else ""
    if cursor.takes("[ARGS]") or (is_framed and name in tools and cursor.sees("{")):
        return arguments_in_json(cursor, "mistral", cursor.begin(name, identifier), tools)
    raise NoCallError


def arguments_in_json(
    cursor: Cursor, family: str, call: ParsedCall, tools: Schemas, closings: Sequence[str] = ()
) -> FoundCalls:
    """Read an object of arguments into a call that has been begun."""
    if not cursor.sees("{"):
        raise NoCallError
    reader = ObjectReader(cursor, closings, is_loose=family == "gemma")
    try:
        reader.read()
    finally:
        call.arguments.update(reader.value or {})
    return FoundCalls(
        family, [_typed_call(call.name, call.arguments, tools, call.id)], reader.slips
    )


def calls_in_json(
    cursor: Cursor,
    family: str,
    call_in: Callable[[Any], tuple[Any, Any]],
    tools: Schemas,
    closings: Sequence[str],
) -> FoundCalls:
    """Read a call's object, or a list of them. `call_in` gives the name and arguments in one."""
    cursor.is_committed = True
    reader = ObjectReader(cursor, closings)
    try:
        reader.read()
    finally:
        entries = reader.value if isinstance(reader.value, list) else [reader.value]
        for entry in entries:
            name, arguments = call_in(entry)
            # A name that comes last may not be whole yet.
            if not (isinstance(arguments, dict) and name != next(reversed(entry.values()))):
                break
            cursor.drafts.append(ParsedCall(str(name), arguments, _id_in(entry)))
    calls = [_typed_call(*call_in(entry), tools, _id_in(entry)) for entry in entries]
    if not calls:
        raise NoCallError
    if any(call_in(entry)[1] is None for entry in entries):
        reader.slips.append("no arguments")
    return FoundCalls(family, calls, reader.slips)


def tagged_arguments(
    cursor: Cursor,
    family: str,
    tags: ArgumentTags,
    call: ParsedCall,
    tools: Schemas,
    loose_end: LooseEnd | None,
) -> FoundCalls:
    """Read arguments that stand in these tags into a call that has been begun."""
    reader = TaggedReader(tags, cursor, tools.get(call.name), loose_end)
    reader.read_into(call)
    return FoundCalls(family, [call], reader.slips, tags.string_type is None, reader.loose_end)


def _id_in(entry: Any) -> str:
    identifier = at(entry, ("id",))
    return identifier if isinstance(identifier, str) else ""


def _typed_call(name: object, arguments: object, tools: Schemas, identifier: str) -> ParsedCall:
    if arguments in (None, ""):
        arguments = {}
    elif isinstance(arguments, str):
        arguments = parsed(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise NoCallError
    return ParsedCall(name, retyped(arguments, tools.get(name)), identifier)


def _json(cursor: Cursor, tools: Schemas, is_framed: bool) -> FoundCalls:
    """Read an object with a name and arguments, or a list of such objects."""
    # The first key is checked before the rest is read, so that other JSON is not held back.
    ahead = cursor.ahead()
    is_list = bool(ahead.takes("["))
    ahead.expect("{")
    # Some templates show their model the braces twice.
    is_doubled = is_framed and not is_list and bool(ahead.takes("{"))
    key = ahead.expect(*(_FIRST_KEYS if is_framed else _FIRST_KEYS_UNFRAMED))
    ahead.expect(":")
    if not is_framed:
        ahead.expect(*(['"function"'] if key == '"type"' else [f'"{name}"' for name in tools]))
    if is_doubled:
        cursor.expect("{")
    family = "list" if is_list else "json"
    found = calls_in_json(cursor, family, _usual_call_in, tools, [_CLOSING] if is_framed else [])
    if is_framed and not is_list:
        _skip_further_braces(cursor, found)
    return found


def _usual_call_in(entry: Any) -> tuple[Any, Any]:
    if isinstance(at(entry, ("function",)), dict):  # as in a chat completion
        entry = entry["function"]
    if not isinstance(entry, dict):
        return None, None
    key = next((key for key in _ARGUMENT_KEYS if key in entry), None)
    # Other keys may be arguments in the wrong place, or show that this describes a tool.
    if key != "arguments" and entry.keys() - {key, *_OTHER_KEYS}:
        return None, None
    return entry.get("name"), entry.get(key)


def _skip_further_braces(cursor: Cursor, found: FoundCalls) -> None:
    """Move past braces that close nothing, if the closing tag follows them."""
    ahead = cursor.ahead()
    while ahead.takes("}"):
        if ahead.sees(_CLOSING):
            cursor.place = ahead.place
            found.slips.append("a brace too many")


def _qwen(cursor: Cursor, name: str, tools: Schemas, loose_end: LooseEnd | None) -> FoundCalls:
    cursor.takes(">")
    if not cursor.sees("<parameter=", _FUNCTION_END, _CLOSING, "{"):
        raise NoCallError
    call = cursor.begin(name)
    if cursor.sees("{"):  # as Llama 3 may write it
        found = arguments_in_json(cursor, "function", call, tools, [_FUNCTION_END])
    else:
        found = tagged_arguments(cursor, "qwen", _QWEN, call, tools, loose_end)
    if not cursor.takes(_FUNCTION_END):
        found.slips.append(f"no {_FUNCTION_END}")
        if found.family == "qwen":
            _expect_no_more(cursor, call, tools)
    return found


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
