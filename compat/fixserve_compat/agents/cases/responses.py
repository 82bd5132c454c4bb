"""OpenAI's responses, as Codex and the Agents SDK send them."""

from typing import Any

from fixserve.protocol.paths import objects_in
from fixserve_compat import Check, Evidence, Lab
from fixserve_compat.agents import helper
from fixserve_compat.agents.cases.common import asking, on_each
from fixserve_compat.agents.helper import RESPONSES, Asker, Said

_WHERE = {"type": "object", "properties": {"where": {"type": "string"}}}
_PEEK = {"type": "function", "name": "peek", "description": "Peeks.", "parameters": _WHERE}
_TOOLS = [
    {"type": "function", **helper.FUNCTION},
    {"type": "namespace", "name": "disk", "description": "The disk.", "tools": [_PEEK]},
    {"type": "custom", "name": "edit", "description": "Edits a file."},
    {"type": "web_search"},
]


def _call_in(said: Said, *names: str) -> list[Any]:
    calls = [item for item in objects_in(said.last.get("output")) if "call_id" in item]
    return [call.get(name) for call in calls for name in names]


def responses_of_an_agent(lab: Lab) -> Evidence:
    """An agent runs a tool loop through previous_response_id, with each of Codex's tool types."""
    with asking(lab) as ask:
        said = ask(RESPONSES, helper.SECRET)
        yield Check("a text is answered", helper.HEARD in said.text, str(said))
        yield from _tool_loop(ask)


def _tool_loop(ask: Asker) -> Evidence:
    for stream in (False, True):
        said = ask(RESPONSES, helper.FREE_TEXT, tools=_TOOLS, stream=stream)
        seen = _call_in(said, "type", "name", "input")
        yield Check.equal("a custom tool", seen, ["custom_tool_call", "edit", helper.PATCH])
        said = ask(RESPONSES, helper.IN_A_NAMESPACE, tools=_TOOLS, stream=stream)
        yield Check.equal("a namespace", _call_in(said, "namespace", "name"), ["disk", "peek"])
    said = ask(RESPONSES, helper.LOOK, tools=_TOOLS, stream=True)
    seen = [said.reasoning, said.text, said.calls]
    yield Check.equal("a function", seen, [helper.THOUGHT, "", [("look", helper.ARGUMENTS)]])
    output = {"type": "function_call_output", "output": "Two figs."}
    results = [output | {"call_id": call} for call in _call_in(said, "call_id")]
    answer = ask(RESPONSES, results, tools=_TOOLS, previous_response_id=said.last.get("id"))
    has_history = (answer.usage.prompt or 0) > (said.usage.prompt or 0)
    yield Check(
        "the next turn has the last", answer.text == helper.SEEN and has_history, str(answer)
    )


CASES = on_each("responses-api", responses_of_an_agent)
