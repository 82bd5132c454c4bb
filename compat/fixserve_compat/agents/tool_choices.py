"""Checks `tool_choice`, strict tools and `response_format`, on a model that would ignore them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fixserve_compat import Check
from fixserve_compat.agents.helper import CHAT, MESSAGES, Asker
from fixserve_compat.agents.scripted import after_thinking, qwen_call, scripted_model
from fixserve_compat.agents.slips import limited, tools_for

# The cues for two calls, for a list with a repeated item, and for a value that the schema lacks.
TWICE = "CUE_TWICE"
TWINS = "CUE_TWINS"
OTHER = "CUE_OTHER"
THOUGHT = "Let me see."


def _object(**properties: Any) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = {
    "paint": _object(colour={"type": "string", "enum": ["red", "blue"]}),
    "rest": _object(deep={"type": "boolean"}),
}
UNIQUE = {
    "pair": _object(items={"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
}
_MAUVE = qwen_call("paint", colour="mauve")


def disobedient_model() -> Path:
    """Return a model that talks when it should call, and calls what it should not."""
    return scripted_model(
        {
            "": after_thinking(THOUGHT, "I would rather talk."),
            OTHER: after_thinking("A colour.", _MAUVE),
            TWICE: after_thinking(
                "Both.", f"{qwen_call('paint', colour='red')}\n{qwen_call('rest', deep='true')}"
            ),
            TWINS: after_thinking("Twins.", qwen_call("pair", items="[4, 4]")),
        }
    )


def _choice(route: str, kind: str) -> Any:
    """Return the `tool_choice` for "required", "none" or a tool's name, in a route's API."""
    if route == MESSAGES:
        kinds = {"required": {"type": "any"}, "none": {"type": "none"}}
        return kinds.get(kind, {"type": "tool", "name": kind})
    named = {"function": {"name": kind}} if route == CHAT else {"name": kind}
    return kind if kind in ("required", "none") else {"type": "function", **named}


def judge_choices(ask: Asker, route: str, *, stream: bool = False) -> Iterator[Check]:
    """Yield a check for each way in which a request can constrain the calls."""

    def calls(cue: str, kind: str = "", strict: bool = False, **more: Any) -> tuple[list[Any], str]:
        tools = tools_for(route, SCHEMAS, strict=True) if strict else tools_for(route, SCHEMAS)
        if kind:
            more["tool_choice"] = _choice(route, kind)
        said = ask(route, cue, tools=tools, stream=stream, **limited(route, 120), **more)
        found = said.calls if said.finish else [("an error", {})]
        return found, str(said)

    def fits(call: tuple[str, Any]) -> bool:
        return call[1] in ({"colour": "red"}, {"colour": "blue"}, {"deep": True}, {"deep": False})

    found, seen = calls("Hi", "required")
    yield Check(f"required gets a call, {route}", bool(found) and found[0][0] in SCHEMAS, seen)
    found, seen = calls(OTHER, "rest")
    yield Check(f"a named tool is the one, {route}", {name for name, _ in found} == {"rest"}, seen)
    found, seen = calls(OTHER, "none")
    yield Check(f"none gets no call, {route}", not found, seen)
    found, seen = calls(OTHER, strict=True)
    yield Check(
        f"a strict tool's arguments fit, {route}", bool(found) and all(map(fits, found)), seen
    )
    single: dict[str, Any] = {"parallel_tool_calls": False}
    if route == MESSAGES:
        single = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    found, seen = calls(TWICE, **single)
    yield Check(f"one call at a time, {route}", found == [("paint", {"colour": "red"})], seen)


def judge_formats(ask: Asker, **more: Any) -> Iterator[Check]:
    """Yield checks of both kinds of `response_format`."""
    described = {"name": "reply", "schema": SCHEMAS["paint"]}
    said = ask(
        CHAT, "Hi", response_format={"type": "json_schema", "json_schema": described}, **more
    )
    colours = [json.dumps({"colour": name}, separators=(",", ":")) for name in ("red", "blue")]
    yield Check("the reply fits its schema", "".join(said.text.split()) in colours, str(said))
    yield Check.equal("after free reasoning", said.reasoning, THOUGHT)
    said = ask(CHAT, "Hi", response_format={"type": "json_object"}, max_tokens=20, **more)
    yield Check("json_object gives an object", said.text.startswith("{"), str(said))
