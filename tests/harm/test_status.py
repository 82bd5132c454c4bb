"""What the status says of each request, on real servers."""

import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import FIXSERVE, eventually, run
from tiers import full, tiered

from fixserve_compat.llama_server.serving import computed_so_far
from fixserve_compat.storage.restarts import chat
from fixserve_compat.storage.serving import let_it_write, model_of, serve
from fixserve_compat.workloads.chats import edited
from fixserve_compat.workloads.killing import restarts, server_pid
from fixserve_compat.workloads.requests import require, words

SERVERS = {"mlx-lm": "0.32.2", "mlx-vlm": "0.8.6", "llama-cpp": "0.3.16", "llama-server": "9222"}
EACH = tiered(SERVERS, full=["mlx-vlm", "llama-cpp", "llama-server"])
NO_DISK = {"FIXSERVE_DISK_CACHE_BYTES": "0"}
# As Qwen3's does, it keeps reasoning only after the user's last message.
TEMPLATE = """
{%- set ns = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<|im_start|>tools\n' + (tools | tojson) + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
{%- set text = m.content or '' %}
{%- if loop.index < ns.last and '</think>' in text %}{% set text = text.split('</think>')[-1] %}
{%- endif %}
{%- if loop.index > ns.last and m.reasoning_content %}{{ m.reasoning_content }}{% endif %}
{{- text }}{% for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %}
{%- if loop.first and messages | length > 20 %}{{ 'It is long.' }}{% endif %}
{{- '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""
TOOLS = [
    {"type": "function", "function": {"name": name, "description": words(30), "parameters": {}}}
    for name in ("read", "write")
]


@pytest.fixture
def lab(labs, name):
    return labs(name, SERVERS[name])


def status_of(served):
    return served.server.get("/fixserve/status").events[0]


def entry_for(served, messages, **fields):
    reply = require(served.ask(messages, logprobs=False, **fields))
    eventually(lambda: not status_of(served)["requests"]["running"])
    return status_of(served)["requests"]["recent"][0] | {"usage": reply.usage}


def latest_miss(served):
    return status_of(served)["requests"]["recent"][0]["miss"]


def cause_for(served, messages, **fields):
    return (entry_for(served, messages, **fields)["miss"] or {}).get("cause")


@pytest.mark.parametrize("gateway", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", EACH)
def test_a_change_by_the_client_is_named_with_its_place(lab, gateway):
    with serve(lab, model_of(lab, "dense"), gateway=gateway, variables=NO_DISK) as served:
        assert cause_for(served, chat(6)) == "a new conversation"
        warm = entry_for(served, chat(7), stream=True, stream_options={"include_usage": True})
        assert (warm["miss"], warm["source"], warm["status"]) == (None, "memory", 200)
        assert warm["reused_tokens"] == warm["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert warm["reused_tokens"] + warm["computed_tokens"] == warm["usage"]["prompt_tokens"]
        assert 0 <= warm["queued_seconds"] < warm["first_token_seconds"] < warm["seconds"]
        model = status_of(served)["model"]
        listed = served.server.get("/v1/models").events[0]["data"][0]
        assert model == {"id": listed["id"], "context_length": listed["context_length"]}
        assert warm["served_by"] == model["id"]
        assert (warm["generated_tokens"], warm["tokens_per_second"] > 0) == (8, True)

        messages = chat(7)
        messages[5]["content"] = "Fruit again"
        assert cause_for(served, messages) == "the user's message in turn 3 changed at character 7"
        require(served.ask(chat(7)))
        cause = cause_for(served, [*chat(7)[:3], *chat(7)[7:]])
        assert cause == "messages were taken out from turn 2 on"
        messages = chat(7)
        messages[0]["content"] = messages[0]["content"][:60] + "#" + words(200)
        assert cause_for(served, messages) == "the system prompt changed at character 61"

        assert served.ask("no list").status == 400
        eventually(lambda: status_of(served)["requests"]["recent"][0]["status"] == 400)
        assert status_of(served)["requests"]["recent"][0]["error"]["code"]
        assert served.server.post("/v1/chat/completions", b"{banana").status == 400
        assert status_of(served)["requests"]["recent"][0]["error"]["code"] == "invalid_json"
        assert not re.search("banana|Fruit|Never", json.dumps(status_of(served)))


@pytest.mark.parametrize("name", ["mlx-lm", full("llama-server")])
def test_the_tools_and_the_template_are_named(lab):
    call = {"id": "a", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    thinking = {"role": "assistant", "content": "", "reasoning_content": words(80)}
    working = [*chat(4), thinking | {"tool_calls": [call]}]
    working.append({"role": "tool", "tool_call_id": "a", "content": words(50)})
    with serve(lab, model_of(lab, "dense"), "--chat-template", TEMPLATE, variables=NO_DISK) as it:
        ask = {"tool_choice": "none"} if lab.environment.binary else {}
        require(it.ask(chat(2, "T"), tools=TOOLS, logprobs=False, **ask))
        cause = cause_for(it, chat(3, "T"), tools=TOOLS[::-1], **ask)
        assert cause == "the tools came in another order"
        cause = cause_for(it, chat(4, "T"), tools=TOOLS[1:], **ask)
        assert cause == "the number of tools went from 2 to 1"

        require(it.ask(working))
        entry_for(it, [*working, *chat(2)[2:]])
        wanted = "the template dropped the reasoning of turn 4"
        eventually(lambda: status_of(it)["requests"]["recent"][0]["miss"]["cause"] == wanted)

        require(it.ask(chat(10, "L")))
        entry_for(it, chat(11, "L"))
        eventually(lambda: status_of(it)["requests"]["recent"][0]["miss"]["kind"] == "template")


@pytest.mark.parametrize("name", ["mlx-lm", full("llama-cpp"), full("llama-server")])
def test_what_the_server_has_lost_is_named(lab):
    one = {"mlx-lm": ("--prompt-cache-size", 1), "llama-server": ("-np", 1, "-cram", 0)}
    flags = one.get(lab.environment.server.name, ())
    with serve(lab, model_of(lab, "dense"), *flags, gateway=True, variables=NO_DISK) as served:
        for name in "AB":
            require(served.ask(chat(2, name, name)))
        entry_for(served, chat(3, "A", "A"))
        eventually(lambda: latest_miss(served)["cause"] == "evicted for memory")
        assert "--memory-bytes" in latest_miss(served)["remedy"]
        os.kill(server_pid(served.server), signal.SIGKILL)
        eventually(lambda: restarts(served.server) == 1)
        assert served.server.get("/fixserve/").status == 200
        assert cause_for(served, chat(4, "A", "A")) == "the server has restarted since"
        if lab.environment.binary:
            cause = cause_for(served, chat(5, "A", "A"), cache_prompt=False)
            assert cause == "the request has turned the cache off"


@pytest.mark.parametrize("name", ["mlx-lm"])
def test_another_model_in_between_is_named(lab):
    models = [model_of(lab, kind) for kind in ("dense", "sliding")]
    with serve(lab, models[0], "--prompt-cache-size", 1, variables=NO_DISK) as served:
        for model in models:
            require(served.ask(chat(2, model[-5:], model[-5:]), model=model))
        cause = cause_for(served, chat(3, "dense", "dense"), model=models[0])
        assert cause == "another model was used in between"


@pytest.mark.full
@pytest.mark.parametrize("name", SERVERS)
def test_the_source_the_progress_and_the_counts_are_the_engines(labs, name):
    lab = labs(name, None if name == "llama-server" else SERVERS[name])  # 9222 tells no progress
    with serve(lab, model_of(lab, "hybrid"), gateway=True, context=16000) as served:
        require(served.ask(chat(6)))
        if lab.environment.server.name != "mlx-vlm":  # whose own cache keeps no checkpoint there
            entry = entry_for(served, edited(chat(6), "user", 6))
            assert entry["source"] == "checkpoint"
            assert entry["fixes"] or lab.environment.binary
            require(served.ask(chat(6)))
        let_it_write(lab)
        if lab.environment.binary:
            computed = status_of(served)["prompt_tokens"]["computed"]
            assert computed == computed_so_far(served.server)
        os.kill(server_pid(served.server), signal.SIGKILL)
        eventually(lambda: restarts(served.server) == 1)
        entry = entry_for(served, chat(7))
        assert (entry["source"], entry["miss"]) == ("disk", None)
        assert f"{lab.environment.server.name}.disk-cache" in entry["fixes"]
        saved = status_of(served)["saved"]
        assert saved["by_source"]["disk"] == entry["saved_tokens"] == entry["reused_tokens"]
        assert saved["seconds"] > 0

        seen, long = set(), [{"role": "user", "content": words(6000, 3)}]
        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(served.ask, long)
            while not asked.done():
                running = status_of(served)["requests"]["running"]
                seen |= {(r["state"], 0 < (r["read_tokens"] or 0) < 6000) for r in running}
                time.sleep(0.02)
        assert ("reading", True) in seen


@pytest.mark.parametrize("name", EACH)
def test_start_up_is_short_and_names_only_the_public_address(lab):
    with serve(lab, model := model_of(lab, "dense"), gateway=True) as served:
        eventually(lambda: "fixes " in lab.log().partition("fixserve is ready")[2])
        log, url = lab.log(), served.server.url
        states = [fix["state"] for fix in status_of(served)["servers"][0]["fixes"]]
    told = dict(re.findall(r"^  (\w+ ?\w+)  +(.*)", log.partition("is ready")[2], re.MULTILINE))
    assert os.path.basename(model) in told["model"]
    assert told["context"] in ("4,096 tokens", "32,768 tokens")
    assert (told["for clients"], told["status page"]) == (f"{url}/v1", f"{url}/fixserve/")
    assert told["fixes"].startswith(f"{states.count('on')} on")
    assert len(re.findall("^fixserve", log, re.MULTILINE)) <= 3
    assert set(re.findall(r"(?:127.0.0.1:|on port )([1-9][0-9]{3,})\b(?! -)", log)) == {url[17:]}


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama-server"])
def test_a_flag_of_fixserves_after_the_servers_name_is_told_its_place(lab):
    done = run(FIXSERVE, "--binary", lab.environment.binary, "llama-server", "--disable=x")
    assert done.returncode == 2
    assert "Put it before: fixserve --disable ... llama-server" in done.stderr
    with serve(lab, model_of(lab, "dense"), "--alias", "own") as served:
        require(served.ask(chat(2), model="\x1b[31m[bold]"))
        shown = run(FIXSERVE, "status", served.server.url).stdout
        assert "own, asked for as \\x1b[31m[bold]  took" in shown
        assert ("a new conversation" in shown, "cache miss" in shown) == (True, False)
        assert "model: own, with a context of 4,096 tokens" in shown
        watching = [FIXSERVE, "status", "--watch", served.server.url]
        with subprocess.Popen(watching, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if line.startswith("prompt tokens"))
            require(served.ask(chat(3), model="later"))
            next(line for line in process.stdout if "later" in line)
            process.terminate()
