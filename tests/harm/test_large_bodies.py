"""No guard of llama-server's can be passed by making a body large."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from gpu_faults import set_fault, variables_for

from fixserve.gateway.bodies import LARGE_BYTES
from fixserve.protocol.openai import tool_call
from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.helper import CHAT, HEARD, SECRET, TOOLS, user
from fixserve_compat.agents.scripted import QWEN, templates
from fixserve_compat.llama_server.serving import GREEDY_WORDS, image_flags, serve
from fixserve_compat.workloads.images import data_url, stripes
from fixserve_compat.workloads.killing import restarts
from fixserve_compat.workloads.requests import APPLE, words

PADDING = " " * LARGE_BYTES


@pytest.fixture
def lab(labs):
    return labs("llama-server", "9222")


def large_picture(shade, side):
    """A decoder stops at the end of a PNG, so this is as quick to read as a small one."""
    url = data_url(stripes(shade, side) + bytes(LARGE_BYTES))
    return {"type": "image_url", "image_url": {"url": url}}


def test_many_tiny_fields_hide_no_value_from_the_checks(lab):
    tiny = {chr(0x4E00 + n // 600) + chr(0x4E00 + n % 600): 0 for n in range(210_000)}
    body = {"prompt": "Hi", "max_tokens": 1, "mirostat": 3, **tiny}
    with serve(lab) as server:
        reply = server.post("/v1/completions", json.dumps(body, ensure_ascii=False).encode())
        assert (reply.status, restarts(server)) == (400, 0)
        reply = server.chat([user("Hi")], tools=[TOOLS[0] | {"padding": PADDING}], max_tokens=1)
        assert (reply.status, reply.error["message"][:18]) == (400, "tools is too large")


def test_a_large_history_is_fitted_to_the_template(lab):
    with asking(lab) as ask:
        history = [user("Hi") | {"unread": PADDING}, {"role": "system", "content": SECRET}]
        assert ask(CHAT, [*history, user("And?")]).text == HEARD


def test_a_nul_cuts_no_prompt_in_a_large_body_or_in_a_calls_arguments(lab):
    def tokens_read(text, where):
        arguments = json.dumps({"path": text if where == "arguments" else "a"})
        call = {"role": "assistant", "tool_calls": [tool_call("a", "look", arguments)]}
        result = {"role": "tool", "tool_call_id": "a", "content": words(50)}
        question = user(text if where == "large" else "Hi")
        question |= {"unread": PADDING} if where == "large" else {}
        reply = server.chat([question, call, result], tools=TOOLS, max_tokens=1, **GREEDY_WORDS)
        return reply.usage["prompt_tokens"]

    template = ("--chat-template-file", templates() / f"{QWEN}.jinja")
    with serve(lab, *image_flags(), *template) as server:
        for where in ("arguments", "large"):
            assert tokens_read("a\0b", where) == tokens_read("a\ufffdb", where), where


def test_large_images_count_against_the_kv_cache(lab):
    """Each has 256 tokens and a reply of 60. The pool holds one such request at a time."""

    def ask(shade):
        content = [large_picture(shade + 1, 512), {"type": "text", "text": f"Picture {shade}?"}]
        return server.chat([user(content)], max_tokens=60, logit_bias={str(APPLE): 100})

    slow = variables_for(lab)
    set_fault(lab, "slow 0.02")  # injected, so that the requests overlap
    with (
        serve(lab, "-np", 4, "-kvu", *image_flags(), context=512, variables=slow) as server,
        ThreadPoolExecutor() as pool,
    ):
        assert [reply.ok for reply in pool.map(ask, range(2))] == [True] * 2
        assert "after the KV cache overflowed" not in server.process.log()
        assert restarts(server) == 0


def test_a_large_prompt_that_is_cached_in_full_does_not_abort_a_hybrid_model(lab):
    messages = [user(words(100)) | {"unread": PADDING}]
    with serve(lab, kind="hybrid") as server:
        first, second = (server.chat(messages, max_tokens=1, **GREEDY_WORDS) for _ in range(2))
        assert (second.ok, second.text, restarts(server)) == (True, first.text, 0)
