"""Results that the MLX servers get wrong."""

import json
import socket

import pytest

from fixserve_compat.agents import helper
from fixserve_compat.agents.cases.characters import nul_in_a_reply
from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.slips import tools_for
from fixserve_compat.mlx_lm.cases import texts
from fixserve_compat.mlx_lm.serving import serve
from fixserve_compat.mlx_vlm import serving as mlx_vlm
from fixserve_compat.storage.leaving import left_in_a_tool_call


def faults_of(bed, case):
    with bed.patched() as lab:
        checks = list(case(lab))
    assert checks
    return [check for check in checks if not check.holds]


@pytest.mark.parametrize(
    "case", [texts.top_logprobs_name_the_written_token, nul_in_a_reply, texts.every_byte]
)
def test_mlx_lm_says_what_the_model_wrote(testbed, case):
    assert faults_of(testbed(), case) == []


def test_mlx_vlm_decodes_every_byte(testbed):
    assert faults_of(testbed(server="mlx-vlm"), texts.every_byte) == []


@pytest.mark.slow
def test_mlx_vlm_names_the_written_token_beside_a_sorted_list(testbed):
    with (
        testbed(server="mlx-vlm").patched() as lab,
        mlx_vlm.serve(lab, "--top-logprobs-k", 5) as server,
    ):
        body = mlx_vlm.question(lab, "Hi", temperature=1.5, seed=3, logprobs=True, top_logprobs=5)
        reply = mlx_vlm.ask(server, body)
    assert "".join(entry["token"] for entry in reply.logprobs).strip() == reply.text.strip() != ""
    for entry in reply.logprobs:
        values = [top["logprob"] for top in entry["top_logprobs"]]
        assert len(values) == 5
        assert values == sorted(values, reverse=True)


@pytest.mark.parametrize(
    ("server", "version"),
    [
        ("mlx-lm", "0.32.2"),
        pytest.param("mlx-vlm", "0.8.6", marks=pytest.mark.slow),
        pytest.param("llama-cpp", "0.3.16", marks=pytest.mark.slow),
    ],
)
def test_generation_stops_when_a_client_leaves_in_a_tool_call(testbed, server, version):
    assert faults_of(testbed(version, server), left_in_a_tool_call) == []


def test_a_client_that_only_stops_sending_gets_its_whole_stream(testbed):
    tools = tools_for(helper.CHAT, helper.OTHER_TOOL)
    body = {"messages": [helper.user(helper.ENDLESS_CALL)], "tools": tools}
    data = json.dumps(body | {"stream": True, "max_tokens": 300}).encode()
    head = b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(data)
    with (
        testbed().patched() as lab,
        asking(lab, gateway=False) as ask,
        socket.create_connection(("127.0.0.1", ask.server.port)) as connection,
    ):
        connection.sendall(head + data)
        connection.shutdown(socket.SHUT_WR)
        stream = connection.makefile("rb").read()
    assert b'"finish_reason": "length"' in stream
    assert stream.endswith(b"data: [DONE]\n\n")


def test_mlx_lm_refuses_what_it_would_ignore(testbed):
    chat = [helper.user("Hi")]
    with testbed().patched() as lab, serve(lab) as server:
        refused = [
            server.chat(chat, n=2, max_tokens=1),
            server.complete("Hi", best_of=2, max_tokens=1),
            server.chat(chat, response_format={"type": "regex"}, max_tokens=1),
            server.complete("Hi", response_format={"type": "json_object"}, max_tokens=1),
        ]
        served = server.complete(
            "Hi", n=1, best_of=1, response_format={"type": "text"}, max_tokens=1
        )
    assert [reply.status for reply in refused] == [400] * 4
    params = [reply.error["param"] for reply in refused]
    assert params == ["n", "best_of", "response_format", "response_format"]
    assert served.ok


def test_best_of_is_served_behind_the_gateway_if_all_of_its_choices_are_wanted(testbed):
    with testbed().patched() as lab, serve(lab, gateway=True) as server:
        assert len(server.complete("Hi", n=2, best_of=2, max_tokens=1).choices) == 2
        assert server.complete("Hi", n=2, best_of=3, max_tokens=1).status == 400
