"""Constraints on llama-cpp-python, for a chat that does not go through the model's own template."""

import json

import pytest
from support import LLAMA_CPP_RELEASES
from tiers import releases

from fixserve_compat.llama_cpp.serving import serve

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("first", "second")
]

every_release = pytest.mark.parametrize("version", releases(LLAMA_CPP_RELEASES))


def calls_in(reply):
    parts = (choice.get("message") or choice["delta"] for choice in reply.choices)
    return [call["function"] for part in parts for call in part.get("tool_calls") or ()]


@every_release
def test_required_is_enforced_for_one_tool_and_refused_for_several(testbed, version):
    required = {"tool_choice": "required", "temperature": 0, "max_tokens": 60}
    with (
        testbed(version, "llama-cpp").patched() as lab,
        serve(lab, "--chat_format", "chatml") as server,
    ):
        for stream in (False, True):
            calls = calls_in(server.chat(HELLO, tools=TOOLS[:1], stream=stream, **required))
            assert "".join(call.get("name") or "" for call in calls) == "first"
            assert json.loads("".join(call["arguments"] for call in calls)) == {"ok": 1}

            cut = server.chat(HELLO, tools=TOOLS[:1], stream=stream, **required | {"max_tokens": 2})
            assert cut.ok
            assert calls_in(cut) == []

            several = server.chat(HELLO, tools=TOOLS, stream=stream, **required)
            assert (several.status, several.error["param"]) == (400, "tool_choice")


@every_release
def test_a_response_format_that_the_handler_drops_is_refused(testbed, version):
    wanted = {"type": "json_object", "schema": SCHEMA}
    settings = {"response_format": wanted, "temperature": 0, "max_tokens": 60}
    with (
        testbed(version, "llama-cpp").patched() as lab,
        serve(lab, "--chat_format", "chatml-function-calling") as server,
    ):
        alone = server.chat(HELLO, **settings)
        beside_tools = server.chat(HELLO, tools=TOOLS, tool_choice="auto", **settings)
    assert json.loads(alone.text) == {"ok": 1}
    assert (beside_tools.status, beside_tools.error["param"]) == (400, "response_format")
