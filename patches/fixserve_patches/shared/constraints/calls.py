"""Builds the grammar of a call to one tool, as each family of models spells it."""

import json
from dataclasses import dataclass
from typing import Any

from fixserve_patches.shared.constraints.lark import SPACE, Lark, quoted
from fixserve_patches.shared.tool_calls.arguments import types_of
from fixserve_patches.shared.tool_calls.objects import QUOTE

_BASIC_KEYWORDS = {"type", "description", "title", "default", "examples", "deprecated", "nullable"}
_OBJECT_KEYWORDS = _BASIC_KEYWORDS | {"properties", "required", "additionalProperties", "$schema"}
_DEFINITIONS = ("$defs", "definitions")


@dataclass(frozen=True)
class Tags:
    """The markup of arguments that are not written as JSON.

    `before` and `after` enclose each argument, with KEY standing for its name. `string` encloses
    a string value, and `padding` is inside that. `between` separates the arguments, and `around`
    encloses them all.
    """

    before: str
    after: str = ""
    string: str = ""
    padding: str = ""
    between: str = ""
    around: tuple[str, str] = ("", "")


@dataclass(frozen=True)
class Spelling:
    """Says how a family of models writes a tool call.

    NAME in the `head` stands for the tool's name. The arguments follow in `tags` if those can
    express them, and else as JSON. If it `repeats`, a reply may have several calls.
    """

    head: str
    tail: str = ""
    tags: Tags | None = None
    repeats: bool = True

    def head_for(self, name: str) -> str:
        return self.head.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1])


# The readers take JSON in any family's tags, so that will do for every other model.
USUAL = Spelling('<tool_call>\n{ "name": "NAME", "arguments":', " }\n</tool_call>")
SPELLINGS = {
    "qwen": Spelling(
        "<tool_call>\n<function=NAME>",
        "\n</function>\n</tool_call>",
        Tags("<parameter=KEY>", "</parameter>", padding="\n"),
    ),
    "glm": Spelling(
        "<tool_call> NAME",
        "\n</tool_call>",
        Tags("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>"),
    ),
    "gemma": Spelling(
        "<|tool_call>call:NAME",
        "<tool_call|>",
        Tags("KEY:", string=QUOTE, between=",", around=("{", "}")),
    ),
    "mistral": Spelling("[TOOL_CALLS]NAME[ARGS]"),
    "list": Spelling('[TOOL_CALLS] [{"name": "NAME", "arguments":', "}]"),
    "function": Spelling("<function=NAME>", "</function>"),
    "bare": Spelling('{"name": "NAME", "parameters":', "}", repeats=False),
    "channels": Spelling("<|channel|>commentary to=functions.NAME", repeats=False),
}


def after_head(lark: Lark, spelling: Spelling, schema: Any, *, is_strict: bool) -> str:
    """Return the grammar of a call's arguments and closing tags."""
    arguments = None
    if spelling.tags:
        arguments = _tagged_arguments(lark, spelling.tags, schema, is_strict)
    if arguments is None:
        arguments = f"{SPACE} {lark.json(schema)}"
    if spelling is SPELLINGS["channels"]:
        content_type = f"{SPACE} ({lark.markup('<|constrain|>')})? {quoted('json')}"
        arguments = f"({content_type})? {lark.markup('<|message|>')} {arguments}"
    return f"{arguments} {lark.markup(spelling.tail)}"


def _tagged_arguments(lark: Lark, tags: Tags, schema: Any, is_strict: bool) -> str | None:
    """Return the grammar of arguments in tags, or None if tags cannot express the schema."""
    properties = schema.get("properties") or {}
    required = schema.get("required") or ()
    has_simple_keywords = schema.keys() <= _OBJECT_KEYWORDS.union(_DEFINITIONS)
    is_simple = has_simple_keywords and set(required) <= properties.keys()
    if tags.between and properties.keys() - required:  # an omitted one would leave its separator
        return None
    if not is_simple and (is_strict or not properties):
        return None
    # Each value's schema is compiled alone, where these references would lead elsewhere.
    text = json.dumps(schema)
    if '"#"' in text or '"#/properties' in text:
        return None
    arguments = []
    for key in properties:
        value = _tagged_value(lark, tags, schema, key, is_strict)
        if value is None:
            return None
        # The key goes in afterwards, so that none of it is taken for a tag or for free space.
        before = lark.markup(tags.before.replace("KEY", "\0")).replace(r"\u0000", quoted(key)[1:-1])
        argument = f"({SPACE} {before} {value})"
        arguments.append(argument if key in required else f"{argument}?")
    opening, closing = map(quoted, tags.around)
    separator = f" {quoted(tags.between)} "
    return f"{opening} {separator.join(arguments)} {closing}"


def _tagged_value(lark: Lark, tags: Tags, schema: Any, key: str, is_strict: bool) -> str | None:
    """Return the grammar of one value and its closing tag, or None if tags cannot express it."""
    own = schema["properties"][key]
    types = types_of(schema, key)
    after = lark.markup(tags.after)
    if types and "string" not in types:
        definitions = {name: schema[name] for name in _DEFINITIONS if name in schema}
        return f"{SPACE} {lark.json(own | definitions)} {SPACE} {after}"
    quote = lark.markup(tags.string)
    if types == {"string"} and _is_choice_of_words(own):
        words = " | ".join(quoted(tags.padding + word + tags.padding) for word in own["enum"])
        return f"{quote} ({words}) {quote} {after}"
    if is_strict and not _takes_any_string(own):
        return None
    text = f"{quote} {lark.through(tags.string or tags.after)}"
    return f'({text} | "null")' if tags.string and "null" in types else text


def _is_choice_of_words(schema: Any) -> bool:
    """Return whether a string's schema is only an `enum`, with no empty value."""
    if not schema.keys() <= {*_BASIC_KEYWORDS, "enum"}:
        return False
    words = schema.get("enum")
    return bool(words) and all(words)


def _takes_any_string(schema: Any) -> bool:
    if not isinstance(schema, dict) or not schema.keys() <= {*_BASIC_KEYWORDS, "anyOf"}:
        return False
    declared = schema.get("type", "string")
    types = declared if isinstance(declared, list) else [declared]
    is_simple = set(types) <= {"string", "null"}
    return is_simple and all(map(_takes_any_string, schema.get("anyOf", ())))
