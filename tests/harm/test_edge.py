"""Messages and Responses become chats, and lose nothing that the servers' own routes give."""

import json
import re
from contextlib import closing

import pytest
from support import write

from fixserve.protocol.openai import tool_call
from fixserve.protocol.paths import at
from fixserve_compat.agents import helper
from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.helper import ANTHROPIC_TOOL, CHAT, LOOK, MESSAGES, RESPONSES, user
from fixserve_compat.llama_server.serving import GREEDY_WORDS, TOOLS_FLAGS, serve
from fixserve_compat.workloads.requests import words


def text(value):
    return {"type": "text", "text": value}


USE = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": helper.ARGUMENTS}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("Two"), text(" figs.")]}
TOOL_LOOP = [user(LOOK), {"role": "assistant", "content": [USE]}, user([RESULT])]
PARTS = [{"type": "input_text", "text": "Hi"}, {"type": "input_text", "text": "there"}]
QUESTIONS = [
    (MESSAGES, [user([text("Hi"), text("there")])], {"system": [text("Be"), text(" brief.")]}),
    (MESSAGES, TOOL_LOOP, {"tools": [ANTHROPIC_TOOL]}),
    (MESSAGES, LOOK, {"tools": [ANTHROPIC_TOOL]}),
    (MESSAGES, "Hi", {"stop_sequences": ["never", "HALT"]}),
    (MESSAGES, "Hi", {"stop_sequences": ["HALT and less"]}),  # its start is held back, and comes
    (MESSAGES, "Hi", {"stop_sequences": ["greeting"]}),  # in the reasoning
    (MESSAGES, "Hi", {"thinking": {"type": "enabled", "budget_tokens": 150}}),
    (RESPONSES, [user(PARTS)], {"instructions": "Be brief."}),
    (RESPONSES, LOOK, {"tools": [{"type": "function", **helper.FUNCTION}]}),
]


def meaning(said):
    events = [event for event in said.reply.events if event != "[DONE]"]
    stops = [
        event.get("stop_sequence") or at(event, ("delta", "stop_sequence")) for event in events
    ]
    at_start = at(events, (0, "message", "usage")) or {}
    return {
        "output": (said.reasoning, said.text, said.calls),
        "prompt": said.usage.prompt,
        "prompt at the start": sum(
            at_start.get(n, 0) for n in ("input_tokens", "cache_read_input_tokens")
        ),
        "stop": next(filter(None, stops), None),
        "model": said.last.get("model") or at(events, (0, "message", "model")),
    }


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "version"),
    [("llama-server", "9222"), ("llama-server", "1!1.0.0"), ("mlx-vlm", "0.8.6")],
)
def test_a_request_means_what_it_does_on_the_servers_own_route(labs, name, version):
    found = []
    for lab in (labs(name, version, bare=True), labs(name, version)):
        with asking(lab) as ask:
            asked = [(r, h, {**b, "stream": s}) for r, h, b in QUESTIONS for s in (False, True)]
            answers = [meaning(ask(route, history, **body)) for route, history, body in asked]
            count = ask(f"{MESSAGES}/count_tokens", TOOL_LOOP, tools=[ANTHROPIC_TOOL])
            found.append([*answers, count.last["input_tokens"]])
    assert any(answer["stop"] == "HALT" for answer in found[0][:-1])
    assert [pair for pair in zip(*found, strict=True) if pair[0] != pair[1]] == []


def test_llama_servers_own_fields_reach_it_on_every_route(labs):
    with serve(labs("llama-server", "9222")) as server:
        sampled = {**GREEDY_WORDS, "temperature": 5, "seed": 7, "min_p": 0}
        chat = server.chat([user("Hi")], max_tokens=8, **sampled)
        body = {"messages": [user("Hi")], "max_tokens": 8, "extra_params": sampled}
        message = server.post(MESSAGES, body).events[0]
        body = {"input": "Hi", "max_output_tokens": 8, "return_progress": True, **sampled}
        *events, done = server.post(RESPONSES, body | {"stream": True}).events
    assert done == "[DONE]"
    assert message["content"] == [text(chat.text)]
    assert events[-1]["response"]["output_text"] == chat.text
    assert events[-1]["timings"]["predicted_n"] == 8
    assert any("prompt_progress" in event for event in events)


def raw(server, method, path, body=None, **headers):
    with closing(server.connection()) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


@pytest.mark.full
def test_a_conversations_message_can_be_read_again(labs):
    with asking(labs("llama-server", "1!1.0.0")) as ask:
        body = '{"messages": [{"role": "user", "content": "Hi"}], "stream": true, "temperature": 0}'
        _, stream = raw(ask.server, "POST", MESSAGES, body, **{"X-Conversation-Id": "c"})
        assert stream.endswith(b'{"type":"message_stop"}\n\n')
        assert raw(ask.server, "GET", "/v1/stream?conv_id=c") == (200, stream)
        assert raw(ask.server, "GET", "/v1/stream?conv_id=c&from=100") == (200, stream[100:])
        raw(ask.server, "DELETE", "/v1/stream?conv_id=c")
        assert raw(ask.server, "GET", "/v1/stream?conv_id=c")[0] == 404


@pytest.mark.full
@pytest.mark.parametrize("bare", [True, False])
def test_a_page_may_send_plain_text_to_the_routes_of_mlx_vlm_that_take_it(labs, bare):
    page = {"Content-Type": "text/plain", "Origin": "http://page.test"}
    with asking(labs("mlx-vlm", bare=bare)) as ask:
        chat = json.dumps({"model": ask.model, "messages": [user("Hi")], "max_tokens": 2})
        response = json.dumps({"model": ask.model, "input": "Hi", "max_output_tokens": 2})
        assert raw(ask.server, "POST", MESSAGES, chat, **page)[0] == 200
        assert raw(ask.server, "POST", f"{MESSAGES}/count_tokens", chat, **page)[0] == 200
        assert raw(ask.server, "POST", RESPONSES, response, **page)[0] == 200
        status, refusal = raw(ask.server, "POST", CHAT, chat, **page)
        assert status in (400, 422)
        assert bare or b"Content-Type: application/json" in refusal


@pytest.mark.full
def test_what_only_mlx_vlm_can_do_goes_on_with_the_gateways_history(labs):
    with asking(labs("mlx-vlm")) as ask:
        first = ask(RESPONSES, helper.SECRET).last
        with_shell = ask(
            RESPONSES, "Go on", previous_response_id=first["id"], tools=[{"type": "shell"}]
        )
        plain = ask(RESPONSES, "Go on", previous_response_id=first["id"])
        assert with_shell.text == plain.text == helper.HEARD
        assert with_shell.usage.prompt > plain.usage.prompt + 20  # the server describes that tool
        stored = f"{RESPONSES}/{with_shell.last['id']}"
        assert ask.server.get(stored).events[0]["output"] == with_shell.last["output"]
        (item,) = ask.server.get(f"{stored}/input_items").events[0]["data"]
        assert item.items() > user([{"type": "input_text", "text": "Go on"}]).items()
        body = {"model": ask.model, "input": "Hi", "previous_response_id": with_shell.last["id"]}
        compacted = ask.server.post(f"{RESPONSES}/compact", body).events[0]
        assert compacted["object"] == "response.compaction"
        assert helper.SECRET in str(compacted["output"])
        assert raw(ask.server, "DELETE", stored)[0] == 200
        assert ask.server.post(RESPONSES, body).status == 404


# The gateway logs the size of each large text that it parses or encodes as JSON.
_COUNT_JSON = """
import json, sys
import msgspec.json

def counting(module, name, action):
    function = getattr(module, name)
    def counted(value, **options):
        result = function(value, **options)
        data = value if action == "parsed" else result
        if len(data) > 10_000 and (b"PROMPT" if isinstance(data, bytes) else "PROMPT") in data:
            print(f"json {action}", file=sys.stderr, flush=True)
        return result
    setattr(module, name, counted)

counting(json, "loads", "parsed")
counting(json, "dumps", "encoded")
counting(msgspec.json, "decode", "parsed")
counting(msgspec.json, "encode", "encoded")
"""


def rounds(route, count):
    """Return a long tool loop in the API of a route."""
    history = [user(f"PROMPT {words(2000)}")]
    for number in range(count):
        name, output = f"call{number}", words(20, number)
        if route == CHAT:
            history.append(
                {"role": "assistant", "content": "", "tool_calls": [tool_call(name, "look", "{}")]}
            )
            history.append({"role": "tool", "tool_call_id": name, "content": output})
        else:
            history.append({"role": "assistant", "content": [USE | {"id": name}]})
            history.append(user([RESULT | {"tool_use_id": name, "content": output}]))
    return history


@pytest.mark.parametrize(("route", "most_encodings"), [(CHAT, 0), (MESSAGES, 1)])
def test_a_warm_turn_of_a_tool_loop_is_parsed_once_and_only_its_tail_is_rendered(
    labs, route, most_encodings
):
    lab = labs("llama-server", "9222")
    site = write(lab.directory / "site/sitecustomize.py", _COUNT_JSON).parent
    variables = {"PYTHONPATH": str(site), "FIXSERVE_DEBUG": "1"}
    tools = helper.TOOLS if route == CHAT else [ANTHROPIC_TOOL]
    with serve(lab, *TOOLS_FLAGS, kind="hybrid", context=8192, variables=variables) as server:
        for count in range(1, 6):
            seen = len(server.process.log())
            body = {
                "messages": rounds(route, count),
                "tools": tools,
                "max_tokens": 2,
                "stream": True,
            }
            assert server.post(route, body | GREEDY_WORDS).status == 200
            server.get("/health")  # the gateway logs a request's end after its reply
        log = server.process.log()[seen:]
    assert log.count("json parsed") == 1
    assert log.count("json encoded") <= most_encodings
    read = re.findall(r"asking POST /(?:apply-template|tokenize), with (\d+) bytes", log)
    assert 0 < sum(map(int, read)) < len(str(body)) / 2
    (steps,) = re.findall(r"request \d+ took (.*)", log)
    assert steps.endswith("CheckpointRescue > Sending")
    assert ("LlamaServerMessages" in steps) == (route == MESSAGES)
    assert "AdapterCache" not in steps  # this model has no adapters
    assert "PROMPT" not in log
