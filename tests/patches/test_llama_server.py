"""llama-server's fixes, as official clients meet them."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import anthropic
import openai
import pytest
from support import LLAMA_SERVER_RELEASES
from tiers import releases

from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.helper import CHAT, MESSAGES
from fixserve_compat.agents.scripted import after_thinking, scripted_model
from fixserve_compat.llama_server.serving import (
    GREEDY_WORDS,
    TOOLS_FLAGS,
    serve,
)
from fixserve_compat.workloads.chats import computed_tokens, history
from fixserve_compat.workloads.killing import restarts, server_pid
from fixserve_compat.workloads.requests import words

ASK = [{"role": "user", "content": "Go"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"enum": ["yes"]},
        "b": {"type": "array", "maxItems": 5000, "items": {"enum": [1]}},
    },
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.fixture(params=releases(LLAMA_SERVER_RELEASES))
def lab(request, testbed):
    with testbed(request.param, "llama-server").patched() as made:
        yield made


def killer(server, after):
    """Kills the child once, when so many events have come."""
    pid, seen = server_pid(server), []

    def on_event():
        seen.append(None)
        if len(seen) == after:
            os.kill(pid, signal.SIGKILL)

    return on_event


def test_the_openai_client_works_tool_calls_included(lab):
    with serve(lab, *TOOLS_FLAGS, "--api-key", "sesame", kind="caller") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0)
        options = {
            "model": client.models.list().data[0].id,
            "messages": ASK,
            "tools": [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "max_tokens": 100,
            "temperature": 0,
        }
        with client.chat.completions.stream(**options) as stream:
            replies = [stream.get_final_completion(), client.chat.completions.create(**options)]
        for reply in replies:
            (call,) = reply.choices[0].message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)["a"]) == (
                "write",
                "yes",
            )
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="no").chat.completions.create(**options)


def test_the_anthropic_client_works_tool_calls_included(lab):
    with serve(lab, *TOOLS_FLAGS, "--api-key", "sesame", kind="caller") as server:
        client = anthropic.Anthropic(base_url=server.url, api_key="sesame", max_retries=0)
        options = {
            "model": "any",
            "messages": ASK,
            "tools": [{"name": "write", "input_schema": SCHEMA}],
            "tool_choice": {"type": "any"},
            "max_tokens": 100,
            "extra_body": {"temperature": 0},
        }
        with client.messages.stream(**options) as stream:
            replies = [stream.get_final_message(), client.messages.create(**options)]
        for reply in replies:
            call = next(block for block in reply.content if block.type == "tool_use")
            assert (call.name, call.input["a"]) == ("write", "yes")


def test_a_sampled_stream_that_cannot_be_replayed_is_continued(lab):
    # This route takes no seed, so the same request would give another text.
    with serve(lab) as server:
        body = {"messages": ASK, "max_tokens": 300, "temperature": 1, "top_k": 3, "stream": True}
        reply = server.post("/v1/messages", body, killer(server, 3))
        kinds = [event["type"] for event in reply.events]
        assert (reply.error, restarts(server)) == (None, 1)
        assert [kinds.count(kind) for kind in ("message_start", "message_stop")] == [1, 1]
        ending = reply.events[-2]
        assert (
            ending["usage"]["output_tokens"] > 250 or ending["delta"]["stop_reason"] == "end_turn"
        )


def test_a_stream_without_a_seed_goes_on_within_its_grammar(lab):
    with serve(lab) as server:
        grammar = 'root ::= "<" ([a-z] "1"){150} ">"'
        body = {"prompt": "Go", "grammar": grammar, "temperature": 1, "stream": True}
        reply = server.post("/v1/completions", body, killer(server, 10))
        assert (reply.ok, restarts(server), len(reply.text), reply.text[-2:]) == (
            True,
            1,
            302,
            "1>",
        )


def test_paused_streams_get_the_replies_that_they_get_alone(lab):
    with serve(lab, context=1024) as server, ThreadPoolExecutor() as pool:

        def ask(number):
            sampling = {"temperature": number % 2, "seed": 3, "ignore_eos": True, "stream": True}
            return server.chat(
                [{"role": "user", "content": words(9, number)}], **GREEDY_WORDS | sampling
            )

        together = list(pool.map(ask, range(2)))
        # On a busy machine a tiny model can outrun the margin, and then both run again alone.
        assert "graceful-decode retried" in server.process.log()
        alone = [ask(number) for number in range(2)]
        assert [(r.ok, r.text) for r in together] == [(True, r.text) for r in alone]


def test_a_request_does_not_wait_for_an_endless_one_that_sends_no_events(lab):
    with serve(lab, context=32768) as server:
        endless = {"prompt": "Go", "ignore_eos": True, **GREEDY_WORDS}
        threading.Thread(target=server.post, args=("/completion", endless), daemon=True).start()
        while not any(slot["is_processing"] for slot in server.get("/slots").events[0]):
            pass
        assert server.complete("Hi", stop=[" "], **GREEDY_WORDS).ok
        assert any(slot["is_processing"] for slot in server.get("/slots").events[0])


@pytest.mark.parametrize(("kind", "rescued"), [("dense", False), ("hybrid", True)])
def test_only_a_model_that_needs_checkpoints_gets_them_and_usage_stays_true(lab, kind, rescued):
    with serve(lab, kind=kind) as server:
        reply = server.chat(history(3, size=70), max_tokens=2, **GREEDY_WORDS)
        assert computed_tokens(reply) == reply.usage["prompt_tokens"]
        rescue = server.get("/fixserve/status").events[0]["servers"][0]["fixes"][-1]
        assert (rescue["id"], bool(rescue["events"])) == ("llama-server.checkpoint-rescue", rescued)


def test_a_byte_that_is_not_utf8_costs_no_reasoning_and_makes_none_into_text(testbed):
    scripts = {"": after_thinking("A greeting.", "Hello \udcff there."), "CUE_CUT": "Odd \udcff."}
    with (
        testbed("9222", "llama-server").patched() as lab,
        asking(lab, model=scripted_model(scripts)) as ask,
    ):
        for route, stream in product((CHAT, MESSAGES), (False, True)):
            said = ask(route, "Hi", stream=stream)
            assert (said.reasoning, said.text) == ("A greeting.", "Hello \ufffd there."), said
            cut = ask(route, "CUE_CUT", stream=stream)
            assert (cut.text, cut.reply.error["code"]) == ("", "invalid_model_output"), cut
