"""What models write in place of a well-formed call, and what the client should get of it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fixserve_compat import Check
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker
from fixserve_compat.agents.scripted import QWEN, after_thinking, qwen_call, scripted_model
from fixserve_compat.installs.environments import Environment

JSON, MINISTRAL = "Qwen-Qwen3-0.6B", "mistralai-Ministral-3-14B-Reasoning-2512"
CHANNELS = "openai-gpt-oss-120b"
_DEPTH = {"anyOf": [{"$ref": "#/$defs/Depth"}, {"type": "null"}]}
_OWN = {"path": {"type": "string"}, "depth": {"type": "integer"}, "limit": _DEPTH}
SCHEMAS: dict[str, Any] = {
    "peek": {"type": "object", "properties": _OWN, "$defs": {"Depth": {"type": "integer"}}},
    "ping": {"type": "object", "properties": {}},
}


@dataclass(frozen=True)
class Slip:
    """The reply has the `calls`, and ends with the `text`. Its reasoning has the `thought`.

    llama-server's grammar keeps the model from one that `needs_freedom`.
    """

    script: str
    calls: list[tuple[str, Any]] = field(default_factory=list)
    text: str = ""
    thought: str = ""
    needs_freedom: bool = False
    limit: int = 200


def _qwen(script: str, *calls: dict[str, Any], **more: Any) -> Slip:
    named = [("peek", arguments) for arguments in calls]
    return Slip(after_thinking("Hm.", script), named, thought="Hm.", **more)


def _json(body: str, name: str, arguments: dict[str, Any]) -> Slip:
    return Slip(f"<tool_call>\n{body}\n</tool_call>", [(name, arguments)], needs_freedom=True)


_ROOT, _CALL = {"path": "root"}, qwen_call("peek", path="root")
_PROSE, _SHOWN = "Calls open with <tool_call> in my replies.", f"Like so:\n```\n{_CALL}\n```\nSee?"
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
    scripts = {_cue(number): slip.script for number, slip in enumerate(SLIPS[template].values())}
    return scripted_model({"": "Hello.", **scripts}, template)


def tools_for(route: str, schemas: dict[str, Any], **more: object) -> list[dict[str, Any]]:
    key = "input_schema" if route == MESSAGES else "parameters"
    tools = [
        {"name": name, "description": "A tool.", key: s, **more} for name, s in schemas.items()
    ]
    if route == CHAT:
        return [{"type": "function", "function": tool} for tool in tools]
    return [{"type": "function", **tool} for tool in tools] if route == RESPONSES else tools


def limited(route: str, limit: int) -> dict[str, Any]:
    """And with reasoning on, which Anthropic's API has to ask for."""
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 199}} if route == MESSAGES else {}
    return {"max_output_tokens" if route == RESPONSES else "max_tokens": limit, **thinking}


def _can_show(slip: Slip, release: Environment) -> bool:
    if release.server.name != "llama-server":
        return True
    # The newest build's grammar reaches into the reasoning.
    is_bound = "</tool_call>" in slip.script.rpartition("</think>")[0] and "!" in release.version
    # It also wants a token for each mark, and the scripted model has each token only once.
    is_bound |= slip.script.count("<|channel|>") > 1 and "!" in release.version
    return not (slip.needs_freedom or is_bound)


def judge_slips(ask: Asker, release: Environment, template: str, route: str) -> Iterator[Check]:
    for number, (name, slip) in enumerate(SLIPS[template].items()):
        if not _can_show(slip, release):
            continue
        for stream in (False, True):
            tools = tools_for(route, SCHEMAS)
            said = ask(
                route, _cue(number), tools=tools, stream=stream, **limited(route, slip.limit)
            )
            has_calls = slip.calls and route != RESPONSES  # which has no such reason
            finish = "tool_calls" if has_calls else "length" if slip.limit < 200 else "stop"
            has_text = said.text.rstrip('"}').endswith(slip.text) if slip.text else not said.text
            has_thought = said.reasoning.endswith(slip.thought)
            holds = (said.calls, said.finish, has_text, has_thought) == (
                slip.calls,
                finish,
                True,
                True,
            )
            yield Check(f"{name}, {route}, stream={stream}", holds, f"{said} {said.reasoning!r}")
