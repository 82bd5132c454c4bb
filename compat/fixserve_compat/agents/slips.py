"""Lists what models write in place of a well-formed call, and what the client should get of it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fixserve_compat import Check
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker, Said
from fixserve_compat.agents.scripted import QWEN, after_thinking, qwen_call, scripted_model
from fixserve_compat.installs.environments import Environment

JSON = "Qwen-Qwen3-0.6B"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
CHANNELS = "openai-gpt-oss-120b"
_USUAL_LIMIT = 200
_DEPTH = {"anyOf": [{"$ref": "#/$defs/Depth"}, {"type": "null"}]}
_OWN = {"path": {"type": "string"}, "depth": {"type": "integer"}, "limit": _DEPTH}
SCHEMAS: dict[str, Any] = {
    "peek": {"type": "object", "properties": _OWN, "$defs": {"Depth": {"type": "integer"}}},
    "ping": {"type": "object", "properties": {}},
}


@dataclass(frozen=True)
class Slip:
    """A `script` for the model, and what the client should get of it.

    The reply has the `calls` and ends with the `text`. Its reasoning ends with the `thought`.
    llama-server's grammar keeps the model from writing one that `needs_freedom`.
    """

    script: str
    calls: list[tuple[str, Any]] = field(default_factory=list)
    text: str = ""
    thought: str = ""
    needs_freedom: bool = False
    limit: int = _USUAL_LIMIT


def _qwen(script: str, *calls: dict[str, Any], **more: Any) -> Slip:
    named = [("peek", arguments) for arguments in calls]
    return Slip(after_thinking("Hm.", script), named, thought="Hm.", **more)


def _json(body: str, name: str, arguments: dict[str, Any]) -> Slip:
    return Slip(f"<tool_call>\n{body}\n</tool_call>", [(name, arguments)], needs_freedom=True)


_ROOT = {"path": "root"}
_CALL = qwen_call("peek", path="root")
_PROSE = "Calls open with <tool_call> in my replies."
_SHOWN = f"Like so:\n```\n{_CALL}\n```\nSee?"
_IN_JSON = json.dumps(_ROOT)
_MISTRAL = f"[TOOL_CALLS]peek[ARGS]{_IN_JSON}"
_ANALYSIS = "<|channel|>analysis<|message|>Ponder.<|end|><|start|>assistant<|channel|>"
SLIPS: dict[str, dict[str, Slip]] = {
    QWEN: {
        "a well-formed call": _qwen(_CALL, _ROOT),
        "`all` for an integer": _qwen(
            qwen_call("peek", depth="all"), {"depth": "all"}, needs_freedom=True
        ),
        "`1.5` for an integer": _qwen(
            qwen_call("peek", depth="1.5"), {"depth": "1.5"}, needs_freedom=True
        ),
        "a union and a string": _qwen(
            qwen_call("peek", path="null", limit="7"), {"path": "null", "limit": 7}
        ),
        "no </function>": _qwen(_CALL.replace("</function>\n", ""), _ROOT, needs_freedom=True),
        "no closing tag": _qwen(_CALL.removesuffix("</tool_call>"), _ROOT, needs_freedom=True),
        "no opening tag": _qwen(_CALL.removeprefix("<tool_call>"), _ROOT),
        "another family's": _qwen(
            f"<tool_call>{json.dumps({'name': 'peek', 'arguments': _ROOT})}</tool_call>",
            _ROOT,
            needs_freedom=True,
        ),
        "prose with the tag": _qwen(_PROSE, text=_PROSE, needs_freedom=True),
        "a code block": _qwen(_SHOWN, text=_SHOWN, needs_freedom=True),
        "a call before </think>": Slip(f"Now.\n{_CALL}</think>", [("peek", _ROOT)], thought="Now."),
        "unclosed reasoning": Slip(f"Soon.\n{_CALL}", [("peek", _ROOT)], thought="Soon."),
        "a draft in the reasoning": Slip(
            after_thinking(f"{_CALL}\nRather not.", "No."), [], "No.", "Rather not."
        ),
        "a call that is cut": _qwen(
            "<tool_call>\n<function=peek>\n<parameter=path>\nx lalala", text="lalala", limit=20
        ),
    },
    JSON: {
        "a raw newline": _json(
            '{"name": "peek", "arguments": {"path": "a\nb"}}', "peek", {"path": "a\nb"}
        ),
        "no arguments": _json('{"name": "ping"}', "ping", {}),
    },
    MINISTRAL: {
        "a call inside [THINK]": Slip(f"[THINK]Bon.{_MISTRAL}", [("peek", _ROOT)], thought="Bon."),
        "a call after it": Slip(
            f"[THINK]Oui.[/THINK]{_MISTRAL}", [("peek", _ROOT)], thought="Oui."
        ),
    },
    CHANNELS: {
        "an answer": Slip(f"{_ANALYSIS}final<|message|>Quite.", [], "Quite.", "Ponder."),
        "a call": Slip(
            f"{_ANALYSIS}commentary to=functions.peek <|constrain|>json<|message|>{_IN_JSON}",
            [("peek", _ROOT)],
            thought="Ponder.",
        ),
    },
}


def _cue(number: int) -> str:
    return f"SLIP_{number:02}"


def slipping_model(template: str) -> Path:
    """Return a model that writes each of a template's slips on its cue."""
    scripts = {_cue(number): slip.script for number, slip in enumerate(SLIPS[template].values())}
    return scripted_model({"": "Hello.", **scripts}, template)


def tools_for(route: str, schemas: dict[str, Any], **more: object) -> list[dict[str, Any]]:
    """Return a tool for each named schema, in a route's API."""
    key = "input_schema" if route == MESSAGES else "parameters"
    tools = [
        {"name": name, "description": "A tool.", key: s, **more} for name, s in schemas.items()
    ]
    if route == CHAT:
        return [{"type": "function", "function": tool} for tool in tools]
    return [{"type": "function", **tool} for tool in tools] if route == RESPONSES else tools


def limited(route: str, limit: int) -> dict[str, Any]:
    """Return the fields for a token limit with reasoning on, which Messages has to ask for."""
    if route == MESSAGES:
        return {"max_tokens": limit, "thinking": {"type": "enabled", "budget_tokens": 199}}
    return {"max_output_tokens" if route == RESPONSES else "max_tokens": limit}


def _can_show(slip: Slip, release: Environment) -> bool:
    """Return whether the server's own grammar lets the model write this slip."""
    if release.server.name != "llama-server":
        return True
    if slip.needs_freedom:
        return False
    is_newest_build = "!" in release.version
    # That build's grammar reaches into the reasoning.
    calls_while_reasoning = "</tool_call>" in slip.script.rpartition("</think>")[0]
    # It also wants a token for each mark, and the scripted model has each token only once.
    repeats_a_mark = slip.script.count("<|channel|>") > 1
    return not (is_newest_build and (calls_while_reasoning or repeats_a_mark))


def _is_delivered(slip: Slip, said: Said, route: str) -> bool:
    if slip.calls and route != RESPONSES:  # which has no such reason
        finish = "tool_calls"
    else:
        finish = "length" if slip.limit < _USUAL_LIMIT else "stop"
    has_text = said.text.rstrip('"}').endswith(slip.text) if slip.text else not said.text
    has_thought = said.reasoning.endswith(slip.thought)
    return said.calls == slip.calls and said.finish == finish and has_text and has_thought


def judge_slips(ask: Asker, release: Environment, template: str, route: str) -> Iterator[Check]:
    """Yield a check of each of a template's slips, streamed and not."""
    tools = tools_for(route, SCHEMAS)
    for number, (name, slip) in enumerate(SLIPS[template].items()):
        if not _can_show(slip, release):
            continue
        limit = limited(route, slip.limit)
        for stream in (False, True):
            said = ask(route, _cue(number), tools=tools, stream=stream, **limit)
            holds = _is_delivered(slip, said, route)
            yield Check(f"{name}, {route}, stream={stream}", holds, f"{said} {said.reasoning!r}")
