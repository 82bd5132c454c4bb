"""A grammar that demands an end token, or whose stacks double as a reply nests, harms no server.

Each server runs under a cap on its memory, and each request has a limit on its time.
"""

import json
from contextlib import contextmanager

import psutil
import pytest
from guarded_servers import GO, WITH_GBNF, as_reply, as_tool, cap_memory, in_ci_only_on, restarts
from recursive_inputs import (
    DOUBLING_GRAMMARS,
    DOUBLING_SCHEMAS,
    FACTORABLE,
    ORDINARY_GRAMMARS,
    ORDINARY_SCHEMAS,
)

from fixserve_compat.agents import scripted
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.llama_server import serving as llama_server

# The tiny models' `eos_token` is 2. These end a reply too.
OTHER_ENDS = ["<[0]>", "<|endoftext|>", "<[4]>"]
DEPTH = 24
STALLED_SECONDS = 8


def nested(depth, op):
    return {"a": nested(depth - 1, op), "op": op} if depth else None


def compact(value):
    return json.dumps(value, separators=(",", ":"))


SCRIPTS = {
    "": "Hello.",
    "BRACKETS": "(" * DEPTH + "1" + ")" * DEPTH,
    "DEEP": compact({"a": nested(DEPTH, "mul")}),
    "CALL": scripted.qwen_call("write", a=compact(nested(DEPTH, "mul"))),
    "SHALLOW": compact({"a": nested(2, "add")}),
    "MIXED": compact({"a": {"a": None, "op": "add", "b": "x"}}),
}


@contextmanager
def capped(labs, name, *, bare=False):
    lab = labs(*name.split("@"), bare=bare)
    folder = scripted.scripted_model(SCRIPTS)
    with scripted.serve(lab, folder) as server:
        assert ask(server, "Go").ok
        first = psutil.Process(server.process.pid)
        processes = (first, *first.children(recursive=True))
        for process in processes:
            cap_memory(process)
        server.timeout = STALLED_SECONDS if bare else 60
        try:
            yield server
        finally:
            for process in processes if bare else ():  # a stalled server heeds no request to stop
                process.kill()


def ask(server, cue, **body):
    plain = {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 0}
    return server.chat([{"role": "user", "content": cue}], **{"max_tokens": 400, **plain, **body})


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_GBNF)
@pytest.mark.parametrize(
    ("cue", "body"),
    [
        ("BRACKETS", {"grammar": DOUBLING_GRAMMARS["brackets"]}),
        ("BRACKETS", {"grammar": FACTORABLE["sums"]}),
        (
            "DEEP",
            {"response_format": {"type": "json_object", "schema": DOUBLING_SCHEMAS["tag last"]}},
        ),
    ],
    ids=["brackets", "sums", "union"],
)
def test_doubling_stalls_the_bare_server(labs, name, cue, body):
    with capped(labs, name, bare=True) as server:
        assert ask(server, cue).text.endswith(SCRIPTS[cue])
        assert ask(server, cue, **body).status is None


@pytest.mark.parametrize(
    "name", in_ci_only_on(["llama-cpp@0.3.16", "llama-server@9222"], WITH_GBNF)
)
def test_doubling_is_refused_or_rewritten(labs, name):
    with capped(labs, name) as server:
        for what, grammar in DOUBLING_GRAMMARS.items():
            reply = ask(server, "BRACKETS", grammar=grammar)
            assert reply.status == 400, what
            assert "double with each level of nesting" in reply.error["message"]
        for what, grammar in FACTORABLE.items():
            assert ask(server, "BRACKETS", grammar=grammar).text == SCRIPTS["BRACKETS"], what
        union = DOUBLING_SCHEMAS["tag last"]
        reply = ask(server, "DEEP", **as_reply(union))
        assert reply.text == SCRIPTS["DEEP"], str(reply)
        # Only the other branch has "b", so the merged one allows this and the check does not.
        strict = json.loads(json.dumps(union))
        strict["$defs"]["d1"]["additionalProperties"] = False
        strict["$defs"]["d2"]["properties"]["b"] = {"type": "string"}
        assert ask(server, "MIXED", **as_reply(strict)).status == 422
        assert restarts(server) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-server", "llama-server@9222"])
def test_a_deep_call_of_a_doubling_tool_stalls_only_the_bare_server(labs, name):
    body = as_tool(DOUBLING_SCHEMAS["tag last"])
    with capped(labs, name, bare=True) as server:
        assert ask(server, "CALL", **body).status is None
    with capped(labs, name) as server:
        (call,) = ask(server, "CALL", **body).choices[0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"a": nested(DEPTH, "mul")}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_GBNF)
def test_each_merged_union_compiles(labs, name):
    named = {"type": "function", "function": {"name": "write"}}
    with capped(labs, name) as server:
        for what, schema in DOUBLING_SCHEMAS.items():
            for body in (as_reply(schema), as_tool(schema) | {"tool_choice": named}):
                reply = ask(server, "DEEP", max_tokens=20, **body)
                assert reply.ok or reply.status == 422, (what, str(reply))
        assert restarts(server) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_GBNF)
def test_ordinary_recursion_is_served_as_by_the_bare_server(labs, name):
    bodies = [{"grammar": grammar} for grammar in ORDINARY_GRAMMARS.values()]
    for schema in (*ORDINARY_SCHEMAS.values(), DOUBLING_SCHEMAS["tag last"]):
        bodies.append({"response_format": {"type": "json_object", "schema": schema}})
    texts = []
    for bare in (True, False):
        with capped(labs, name, bare=bare) as server:
            replies = [ask(server, "SHALLOW", max_tokens=30, **body) for body in bodies]
        assert all(reply.ok for reply in replies), [*map(str, replies)]
        texts.append([reply.text for reply in replies])
    assert texts[0] == texts[1]


def demanding(token):
    return {"grammar": f'root ::= "a" {token} "b"', "max_tokens": 9}


@pytest.mark.parametrize("build", in_ci_only_on(["9222"], ["8646", "9222"]))
def test_a_demand_for_an_end_token_aborts_only_the_bare_server(labs, build):
    with llama_server.serve(labs("llama-server", build, bare=True)) as server:
        assert server.complete("Go", **demanding("<|im_start|>")).ok
        assert server.complete("Go", **demanding(OTHER_ENDS[0])).status is None
        assert server.complete("Go", max_tokens=1).status is None
    one_cache = ("-np", 1, "--cache-ram", 0)
    with llama_server.serve(labs("llama-server", build), *one_cache) as server:
        conversation = {"prompt": "one two three four five six", "n_predict": 1}
        server.post("/completion", conversation)
        for token in OTHER_ENDS:
            reply = server.complete("Go", **demanding(token))
            assert reply.status == 400, token
            assert "ends the reply" in reply.error["message"]
        assert server.post("/completion", conversation).events[0]["timings"]["cache_n"] == 5
        assert server.complete("Go", **demanding("<|im_start|>")).ok
        assert restarts(server) == 0


@pytest.mark.slow
def test_a_routers_model_has_its_end_tokens_too(labs):
    with llama_server.route(labs("llama-server", "9222"), kinds=["dense"], images=False) as server:
        assert server.complete("Go", model="dense", **demanding(OTHER_ENDS[0])).status == 400
        assert server.complete("Go", model="dense", **demanding("<|im_start|>")).ok


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.3.23", "0.3.38"])
def test_a_demand_for_an_end_token_fails_one_request_of_llama_cpp_python(labs, version):
    with llama_cpp.serve(labs("llama-cpp", version)) as server:
        for token in OTHER_ENDS:
            assert server.chat(GO, **demanding(token)).status == 400, token
        assert server.chat(GO, max_tokens=1).ok
