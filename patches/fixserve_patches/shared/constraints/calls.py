"""The grammar of a call to one tool, as each family of models spells it."""

import json
from dataclasses import dataclass
from typing import Any

from fixserve_patches.shared.constraints.lark import SPACE, Lark, quoted
from fixserve_patches.shared.tool_calls.arguments import types_of
from fixserve_patches.shared.tool_calls.objects import QUOTE

_NOTES = {"type", "description", "title", "default", "examples", "deprecated", "nullable"}
_OF_AN_OBJECT = _NOTES | {"properties", "required", "additionalProperties", "$schema"}
_DEFINITIONS = ("$defs", "definitions")


@dataclass(frozen=True)
class Tags:
    """What stands around an argument. `string` is around a string, and `padding` inside that."""

    before: str
    after: str = ""
    string: str = ""
    padding: str = ""
    between: str = ""
    around: tuple[str, str] = ("", "")


@dataclass(frozen=True)
class Spelling:
    """`head` has the NAME. The arguments follow in `tags` if they can, and else as JSON."""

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
    """The arguments and the closing tags."""
    tagged = spelling.tags and _tagged(lark, spelling.tags, schema, is_strict)
    arguments = f"{SPACE} {lark.json(schema)}" if tagged is None else tagged
    if spelling is SPELLINGS["channels"]:
        kind = f"{SPACE} ({lark.markup('<|constrain|>')})? {quoted('json')}"
        arguments = f"({kind})? {lark.markup('<|message|>')} {arguments}"
    return f"{arguments} {lark.markup(spelling.tail)}"


def _tagged(lark: Lark, tags: Tags, schema: Any, is_strict: bool) -> str | None:
    """None where tags cannot say all that the schema does."""
    properties, required = schema.get("properties") or {}, schema.get("required") or ()
    is_plain = schema.keys() <= {*_OF_AN_OBJECT, *_DEFINITIONS} and {*required} <= properties.keys()
    has_gaps = tags.between and properties.keys() - required
    if has_gaps or (is_strict and not is_plain) or '"#"' in (text := json.dumps(schema)):
        return None
    if '"#/properties' in text or not (properties or is_plain):
        return None
    parts = []
    for key in properties:
        if (value := _value(lark, tags, schema, key, is_strict)) is None:
            return None
        before = lark.markup(tags.before.replace("KEY", "\0")).replace(r"\u0000", quoted(key)[1:-1])
        parts.append(f"({SPACE} {before} {value}){'' if key in required else '?'}")
    opening, closing = map(quoted, tags.around)
    return f"{opening} {f' {quoted(tags.between)} '.join(parts)} {closing}"


def _value(lark: Lark, tags: Tags, schema: Any, key: str, is_strict: bool) -> str | None:
    own, kinds = schema["properties"][key], types_of(schema, key)
    if kinds and "string" not in kinds:
        definitions = {name: schema[name] for name in _DEFINITIONS if name in schema}
        return f"{SPACE} {lark.json(own | definitions)} {SPACE} {lark.markup(tags.after)}"
    quote, after = lark.markup(tags.string), lark.markup(tags.after)
    if kinds == {"string"} and own.keys() <= {*_NOTES, "enum"} and all(own.get("enum") or [""]):
        words = " | ".join(quoted(tags.padding + word + tags.padding) for word in own["enum"])
        return f"{quote} ({words}) {quote} {after}"
    if is_strict and not _takes_any_string(own):
        return None
    text = f"{quote} {lark.through(tags.string or tags.after)}"
    return f'({text} | "null")' if tags.string and "null" in kinds else text


def _takes_any_string(schema: Any) -> bool:
    if not isinstance(schema, dict) or not schema.keys() <= {*_NOTES, "anyOf"}:
        return False
    kinds = schema.get("type", "string")
    is_simple = {*(kinds if isinstance(kinds, list) else [kinds])} <= {"string", "null"}
    return is_simple and all(map(_takes_any_string, schema.get("anyOf", ())))
