"""SmolLM3-3B, a trained model, understands the prompts that keep an agent's prefix still."""

import pytest
from trained import serving_smollm3

from fixserve.protocol.openai import tool_call
from fixserve_compat.agents.helper import CHAT, MESSAGES, RESPONSES, Asker, user

pytestmark = pytest.mark.slow
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def schema_with(name):
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}


@pytest.fixture(scope="module")
def ask(testbed):
    with serving_smollm3(testbed(server="llama-server").patched(), 2048) as server:
        yield Asker(server)


def acted(ask, name):
    fixes = ask.server.get("/fixserve/status").events[0]["servers"][0]["fixes"]
    return any(fix["id"].endswith(name) and fix["events"] for fix in fixes)


def test_it_heeds_a_reminder_that_ends_a_result(ask):
    tool = {"type": "function", "function": {"name": "read", "parameters": schema_with("path")}}
    call = tool_call("a", "read", '{"path": "port.txt"}')
    history = [
        user("Which port does the service use? Read port.txt."),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "port = 4711"},
        user("<system-reminder>\nThe user has just changed that port to 5822.\n</system-reminder>"),
    ]
    said = ask(CHAT, history, tools=[tool], max_tokens=60, **NO_THINKING)
    assert ("5822" in said.text, acted(ask, "agent-notices")) == (True, True), said


def test_it_calls_a_tool_that_only_the_history_shows(ask):
    search = {"name": "search_tools", "description": "Loads a tool."}
    weather = {"name": "get_weather", "description": "Tells a city's weather."}
    tools = [
        search | {"input_schema": schema_with("query")},
        weather | {"input_schema": schema_with("city"), "defer_loading": True},
    ]
    use = {"type": "tool_use", "id": "a", "name": "search_tools", "input": {"query": "weather"}}
    reference = {"type": "tool_reference", "tool_name": "get_weather"}
    history = [
        user("What is the weather in Oslo?"),
        {"role": "assistant", "content": [use]},
        user([{"type": "tool_result", "tool_use_id": "a", "content": [reference]}]),
    ]
    said = ask(MESSAGES, history, tools=tools, thinking={"type": "disabled"})
    assert said.calls == [("get_weather", {"city": "Oslo"})], said
    assert acted(ask, "deferred-tools")


def test_it_follows_the_instructions_that_were_moved_before_a_summary(ask):
    history = [
        {"role": "developer", "content": "You answer in one short sentence."},
        user("Count the figs."),
        {"role": "developer", "content": "The name of this project is Marzipan."},
        user("Another language model started to solve this problem. It counted 42 figs."),
        user("What is the name of this project, and how many figs were counted?"),
    ]
    said = ask(RESPONSES, history, reasoning={"effort": "none"}, max_output_tokens=60)
    assert ("Marzipan" in said.text, "42" in said.text) == (True, True), said
