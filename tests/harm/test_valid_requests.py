"""What the bare server serves rightly is neither refused nor changed."""

import asyncio
import json
import socket
import sys

import pytest
from support import FIXSERVE, started, write
from tiers import full

from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.anthropic.request import as_chat
from fixserve.protocol.responses.request import PlainRequest
from fixserve_compat.differential.tool_schemas import LOSING, PLAIN, parameters
from fixserve_compat.differential.wire import Question, ask
from fixserve_compat.llama_server.serving import (
    GREEDY_WORDS,
    TOOLS_FLAGS,
    computed_so_far,
    is_whole,
    serve,
)
from fixserve_compat.mlx_lm import serving as mlx_lm
from fixserve_compat.soak.subjects import SUBJECTS
from fixserve_compat.workloads.choices import texts_of
from fixserve_compat.workloads.requests import words
from fixserve_patches.llama_server.adapter.continuation import is_constrained
from fixserve_patches.shared.grammar.schemas import Rewriter
from fixserve_patches.shared.grammar.validation import Verdict, check_relaxed

ASK = [{"role": "user", "content": "Go"}]
LONG = {"type": "string", "maxLength": 5000}
CHAT = "/v1/chat/completions"
REASONING_TOKENS = ".usage.completion_tokens_details.reasoning_tokens"


@pytest.mark.parametrize("name", ["mlx-vlm", full("llama-cpp")])
def test_cut_calls_loose_values_and_odd_headers_get_the_bare_answer(labs, name):
    call = {"id": "a", "type": "function", "function": {"name": "run", "arguments": '{"c":"ls'}}
    cut = [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, *ASK]
    answers = []
    for lab in (labs(name, bare=True), labs(name)):
        body = {
            "messages": ASK,
            "model": SUBJECTS[name].model(lab),
            "max_tokens": 2,
            **GREEDY_WORDS,
        }
        changes = ({"messages": cut}, {"seed": -5}, {"max_tokens": "3", "stream": 1})
        questions = [Question("POST", CHAT, body | change) for change in changes]
        manners = ("9 KB cookie", "60 KB cookie", "repeated headers")
        questions += [Question("POST", CHAT, body, manner=manner) for manner in manners]
        # That fix would also show the model the call, which these templates drop.
        with SUBJECTS[name].start(lab, variables=lab.without("chat-history")) as server:
            answers.append([ask(server.port, question) for question in questions])
    assert all(answer.ok for answer in answers[0])
    for bare, patched in zip(*answers, strict=True):
        assert set(bare.differences(patched)) <= {REASONING_TOKENS}
        assert REASONING_TOKENS not in bare.values


def test_with_no_gateway_several_choices_are_refused(labs):
    with mlx_lm.serve(labs("mlx-lm")) as server:
        reply = server.complete("Hi", n=2, max_tokens=1)
        assert (reply.status, reply.error["param"]) == (400, "n")
        assert "gateway" in reply.error["message"]


@pytest.mark.parametrize("version", ["9222", full("1!1.0.0")])
def test_a_call_is_checked_only_for_what_was_relaxed(labs, version):
    others = [PLAIN[name] for name in ("capped number", "negation", "draft 3")]
    patterns = [LOSING[name] for name in ("unicode class", "named group")]
    unreadable = {"type": "string", "pattern": r"^\p{NoSuchClass}*\S*$"}
    with serve(labs("llama-server", version), *TOOLS_FLAGS, kind="caller") as server:
        for shapes in ([LONG, *others], patterns, [unreadable]):
            function = {"name": "write", "parameters": parameters(*shapes)}
            reply = server.chat(
                ASK,
                tools=[{"type": "function", "function": function}],
                tool_choice="required",
                parallel_tool_calls=False,
                temperature=0,
                max_tokens=150,
            )
            assert reply.ok, str(reply)
            assert reply.choices[0]["finish_reason"] == "tool_calls"


def verdict(schema, value):
    return asyncio.run(check_relaxed(Rewriter(exact=False).rewrite(schema), json.dumps(value)))


def found(schema, value):
    return verdict(schema, value).problem


def test_patterns_are_ecmas_and_a_union_is_judged_by_the_branch_that_fits():
    assert found(LOSING["unicode class"], "Größe_") is None
    assert "breaks pattern" in found(LOSING["unicode class"], "a1")
    optional = parameters({"anyOf": [LONG | {"not": {}}, {"type": "null"}]}) | {"minProperties": 9}
    assert found(optional, {"a": "x"}) is None
    assert found(optional, {"a": "x" * 5001}) == "$.a breaks maxLength 5000"
    assert verdict({"type": "string", "pattern": r"^(\S"}, "a") == Verdict(None, ("pattern",))


def test_equal_prompts_in_one_stream_get_replies_of_their_own(labs):
    with serve(labs("llama-server", "9222")) as server:
        sampled = GREEDY_WORDS | {"temperature": 5, "min_p": 0, "max_tokens": 12, "stream": True}
        assert len(set(texts_of(server.complete(["Hi"] * 3, **sampled)).values())) == 3


@pytest.mark.parametrize("version", ["9222", full("1!1.0.0")])
def test_claude_codes_billing_line_costs_no_second_reading(labs, version):
    stamp = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"
    system = [{"type": "text", "text": text} for text in (stamp, words(300))]
    turns = [{"role": role, "content": words(100, 1)} for role in ("user", "assistant", "user")]
    with serve(labs("llama-server", version), "--metrics", kind="hybrid") as server:
        body = {"system": system, "messages": turns, "max_tokens": 2, "temperature": 0}
        size = server.post("/v1/messages/count_tokens", body).events[0]["input_tokens"]
        assert is_whole(server.post("/v1/messages", body))
        assert size <= computed_so_far(server) < size + 32
        assert is_whole(server.post("/v1/messages", body | {"messages": ASK}))
        assert computed_so_far(server) < size + 100


def test_the_reasoning_effort_and_a_text_format_are_seen():
    effort = {"effort": "low"}
    chats = [
        as_chat({"messages": ASK, "output_config": effort}, print),
        PlainRequest({"input": "Go", "reasoning": effort}, print).as_chat(),
    ]
    assert [chat["reasoning_effort"] for chat in chats] == ["low", "low"]
    asked = (
        {"input": "Go", "text": {"format": {"type": kind}}} for kind in ("json_schema", "text")
    )
    assert [is_constrained(PlainRequest(body, print).as_chat()) for body in asked] == [True, False]


def test_a_tools_input_is_no_count_of_tokens():
    call = {"type": "tool_use", "input": {"input_tokens": 1000, "usage": {"cache_n": 500}}}
    reply = {"content": [call], "usage": {"cache_read_input_tokens": 300, "input_tokens": 5}}
    changed = Anthropic().shifted(reply, cached=-300)
    counts = {"cache_read_input_tokens": 0, "input_tokens": 305}
    assert changed == reply | {"usage": counts}


def test_both_families_of_address_reach_the_host_that_means_all(labs):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    with serve(labs("llama-server", "9222"), "--host", "::") as server:
        assert server.complete("Hi", max_tokens=1, **GREEDY_WORDS).ok


_SPEAKER = """
import sys, time, os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        self.send_response(200); self.send_header("Content-Length", "0"); self.end_headers()
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200); self.send_header("Content-Type", "audio/pcm")
        self.send_header("Transfer-Encoding", "chunked"); self.end_headers()
        self.wfile.write(b"3\\r\\none\\r\\n")
        while not os.path.exists("heard"):
            time.sleep(0.01)
        self.wfile.write(b"3\\r\\ntwo\\r\\n0\\r\\n\\r\\n")

if "--port" in sys.argv:
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def test_speech_is_passed_on_as_it_comes(tmp_path):
    """A stand-in for llama-server, since no model for speech is at hand. It knows no sockets."""
    binary = write(tmp_path / "llama-server", f"#!{sys.executable}{_SPEAKER}")
    binary.chmod(0o755)
    with started(tmp_path, FIXSERVE, "--binary", binary, "llama-server") as server:
        connection = server.connection()
        connection.request("POST", "/v1/audio/speech", '{"input": "Hi", "stream": true}')
        response = connection.getresponse()
        assert response.read(3) == b"one"
        (tmp_path / "heard").touch()
        assert response.read() == b"two"
        assert "cannot use a private socket" in server.process.log()
