"""No schema, pattern or grammar ends the gateway or a server, or keeps either busy for long.

Each server runs under a cap on its memory, and each request has a limit on its time.
"""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import hostile_inputs
import psutil
import pytest
from guarded_servers import GO, WITH_GBNF, as_reply, as_tool, cap_memory, in_ci_only_on, restarts
from hostile_inputs import AWKWARD, GRAMMARS, TOO_MUCH
from support import EVERY_SERVER
from tiers import COMPILED_SERVERS, full, tiered

from fixserve_compat.agents import scripted
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.mlx_lm import serving as mlx_lm

CHAT = "/v1/chat/completions"
SECONDS = 120
SCRIPTS = {"": scripted.after_thinking("So.", "Hello."), "TWINS": "[1,1]", "SMALL": "[0.5]"}


@contextmanager
def watched(labs, name, *, bare=False):
    """Serves the scripted model. At the end, the first process must still give its answer."""
    lab = labs(*name.split("@"), bare=bare)
    folder = scripted.scripted_model(SCRIPTS)
    with scripted.serve(lab, folder, seconds=SECONDS) as server:
        server.model = scripted.model_in(lab, folder)
        assert ask(server, max_tokens=50).text.endswith("Hello.")
        gateway = psutil.Process(server.process.pid)
        for process in (gateway, *gateway.children(recursive=True)):
            cap_memory(process)
        yield server
        assert ask(server, max_tokens=50).text.endswith("Hello.")
        assert restarts(server) == 0


def ask(server, messages=GO, **body):
    return server.chat(messages, **{"model": server.model, "max_tokens": 8, **body})


def assert_answered(server, what, reply):
    """Passes for a reply or a refusal of the request, but not for one that ended the server."""
    assert restarts(server) == 0, what
    # mlx-vlm and llama-server answer some schemas that they cannot compile with a 500 of their own.
    is_uncompiled = reply.status == 500 and re.search("LLGuidance|JSON schema", str(reply.error))
    assert reply.ok or reply.status in (400, 422) or is_uncompiled, (what, str(reply))


@pytest.mark.parametrize("name", tiered(EVERY_SERVER, full=COMPILED_SERVERS, slow=["mlx-vlm"]))
def test_a_schema_past_a_limit_gets_400_in_each_api(labs, name):
    with watched(labs, name) as server:
        for what, schema in TOO_MUCH.items():
            reply = ask(server, **as_reply(schema))
            assert (reply.status, reply.error and reply.error["code"]) == (
                400,
                "invalid_grammar",
            ), (
                what,
                str(reply),
            )
        schema = TOO_MUCH["chain of objects"]
        wanted = {"format": {"type": "json_schema", "name": "r", "schema": schema}}
        common = {"model": server.model, "max_tokens": 8, "max_output_tokens": 8}
        for route, body in {
            "/v1/responses": {"input": "Go", "text": wanted},
            "/v1/messages": {"messages": GO, "output_config": wanted},
        }.items():
            assert server.post(route, common | body).status in (200, 400), route


@pytest.mark.parametrize("name", in_ci_only_on(["mlx-lm", "llama-server@9222"], EVERY_SERVER))
def test_a_tools_schema_past_a_limit_is_relaxed(labs, name):
    small = ("doubling unions", "doubling intersections", "doubling objects", "itself")
    named = {"type": "function", "function": {"name": "write"}}
    with watched(labs, name) as server:
        for what in small:
            for choice in ("required", named):
                reply = ask(server, **as_tool(TOO_MUCH[what]), tool_choice=choice)
                assert reply.ok, (what, str(reply))
        for what in ("chain of objects", "long name", "required names"):  # over the context too
            body = as_tool(TOO_MUCH[what], strict=True)
            assert_answered(server, what, ask(server, **body, tool_choice="required"))


@pytest.mark.parametrize("name", in_ci_only_on(["llama-server@9222"], EVERY_SERVER))
def test_a_schema_at_the_limits_is_answered(labs, name):
    with watched(labs, name) as server:
        for what, schema in AWKWARD.items():
            assert_answered(server, what, ask(server, **as_reply(schema)))
        assert ask(server, **as_reply(AWKWARD["tree"])).ok


@pytest.mark.parametrize("name", in_ci_only_on(["llama-cpp@0.3.16", "llama-server"], WITH_GBNF))
def test_a_grammar_past_a_limit_gets_400(labs, name):
    with watched(labs, name) as server:
        for what, grammar in GRAMMARS.items():
            reply = ask(server, grammar=grammar)
            assert (reply.status, reply.error and reply.error["param"]) == (400, "grammar"), what
        sums = 'root ::= t "+" root | t "-" root | t\nt ::= "(" root ")" | [0-9]+'
        assert ask(server, grammar=sums).ok
        for grammar in ('root ::= ws* "a"\nws ::= " "*', "%llguidance {}\nstart: /a/"):
            assert_answered(server, grammar, ask(server, grammar=grammar))


@pytest.mark.parametrize("name", [full("llama-server"), "llama-server@9222"])
def test_triggers_and_side_routes_cannot_end_llama_server(labs, name):
    def lazily(pattern, kind=2):
        lazy = {"grammar": 'root ::= "H" .*', "grammar_lazy": True, "n_predict": 8}
        triggers = [{"type": kind, "value": pattern}]
        return server.post("/completion", {"prompt": "Go", **lazy, "grammar_triggers": triggers})

    with watched(labs, name) as server:
        for pattern in ("(" * 50_000 + ")" * 50_000, "(.*)*(.*)*x", "a{99999}"):
            assert lazily(pattern).status == 400
        assert lazily("H", kind=9).status == 400
        assert lazily(r"[\s\S]*?(Hello)").status == (400 if "9222" in name else 200)
        for extra in (
            as_reply(TOO_MUCH["doubling unions"]),
            {"grammar": GRAMMARS["nested groups"]},
        ):
            body = {"messages": GO, "max_tokens": 8, "extra_params": extra}
            assert server.post("/v1/messages", body).status == 400
        body = {"input": "Go", "max_output_tokens": 8, **as_reply(TOO_MUCH["itself"])}
        assert server.post("/v1/responses", body).status == 400
        for route in ("/apply-template", "/v1/messages/count_tokens"):
            tool = {"name": "write", "input_schema": TOO_MUCH["itself"]}
            body = {"tools": [tool]} if "messages" in route else as_reply(TOO_MUCH["itself"])
            assert server.post(route, {"messages": GO, **body}).status in (200, 400)


@pytest.mark.parametrize(
    "rounds", [pytest.param(4, marks=pytest.mark.full), pytest.param(100, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", [*EVERY_SERVER, "llama-cpp@0.3.16"])
def test_random_schemas_patterns_and_grammars_are_answered(labs, name, rounds):
    with watched(labs, name) as server:
        for seed in range(rounds):
            chance = random.Random(seed)
            pattern = hostile_inputs.matching(hostile_inputs.random_pattern(chance))
            bodies = [as_reply(hostile_inputs.random_schema(chance)), as_reply(pattern)]
            bodies.append(as_tool(pattern, strict=True) | {"tool_choice": "required"})
            if name in WITH_GBNF:
                bodies.append({"grammar": hostile_inputs.random_grammar(chance)})
            for number, body in enumerate(bodies):
                assert_answered(server, (seed, number), ask(server, **body))


def test_a_grammar_that_allows_no_token_does_not_abort_an_old_build(labs):
    with llama_server.serve(labs("llama-server", "9222")) as server:
        letter = int(llama_server.token_id(server, "a"))
        items = ["<[117]>", "<[9999999]>", "<[2]>", "<|im_end|>", '"\\x00"', "[z-a]"]
        for item in (*items, r"[^\x00-\U7FFFFFFF]"):
            reply = server.complete("Go", grammar=f'root ::= "a" {item} "b"', max_tokens=9)
            assert (reply.status, restarts(server)) == (400, 0), item
        assert server.complete("Go", grammar=f"root ::= <[{letter}]> !<[2]>").text[0] == "a"
        assert server.complete("Go", json_schema={"const": 1}, ignore_eos=True).status == 400
        for ban in ([[letter, False]], {str(letter): -1e39}):
            assert server.complete("Go", grammar='root ::= "a"', logit_bias=ban).text == "a"
        nul = {"type": "string", "pattern": r"^\x00$"}
        assert server.complete("Go", json_schema=nul, max_tokens=9).status in (200, 422)
        assert restarts(server) == 0


def _twins(server, schema, cue="TWINS"):
    messages = [{"role": "user", "content": cue}]
    plain = {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 0}
    return ask(server, messages, max_tokens=20, **as_reply(schema), **plain)


@pytest.mark.full
def test_a_violation_is_refused_however_slowly_its_check_runs(labs):
    """The load is injected: each process that checks a reply is suspended for a while."""
    unique = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    with watched(labs, "llama-server@9222") as server, ThreadPoolExecutor(16) as clients:
        gateway = psutil.Process(server.process.pid)
        before = set(gateway.children())
        replies = [clients.submit(_twins, server, unique) for _ in range(16)]
        checkers = suspend_new_children(gateway, before, seconds=7)
        assert [reply.result().status for reply in replies] == [422] * 16
        assert 1 <= len(checkers) <= 2


def suspend_new_children(parent, known, seconds):
    found = set()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for process in set(parent.children()) - known - found:
            with suppress(psutil.NoSuchProcess):
                if any(word.endswith(".py") for word in process.cmdline()):
                    process.suspend()
                    found.add(process)
        time.sleep(0.01)
    for process in found:
        with suppress(psutil.NoSuchProcess):
            process.resume()
    return found


@pytest.mark.parametrize("name", ["llama-server@9222", "llama-cpp@0.3.16"])
def test_a_keyword_that_llama_cpp_passes_over_is_checked(labs, name):
    with watched(labs, name) as server:
        numbers = {"type": "array", "items": {"type": "number", "minimum": 5}}
        reply = _twins(server, numbers, "SMALL")
        assert reply.status == 422, str(reply)
        assert "$[0] breaks minimum" in reply.error["message"]
        numbers["items"] |= {"minimum": 0, "exclusiveMinimum": True, "multipleOf": 0.1}
        assert _twins(server, numbers, "SMALL").text == "[0.5]"


def test_what_cannot_be_enforced_for_a_tokenizer_is_refused(labs):
    """The fault is injected: llguidance cannot be loaded, and so reads no vocabulary."""
    with mlx_lm.serve(labs("mlx-lm"), prepare=(hostile_inputs.hide_llguidance,)) as server:
        reply = server.chat(GO, max_tokens=2, **as_reply({"type": "object"}))
        assert (reply.status, reply.error["param"]) == (400, "response_format")
        assert server.chat(GO, max_tokens=2, **as_tool({}, strict=True)).ok
