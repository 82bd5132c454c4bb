"""The status states no cause, count or state that is not true, on real servers."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support import FIXSERVE, eventually, run

from fixserve_compat.agents import helper
from fixserve_compat.agents.cases.common import asking
from fixserve_compat.agents.helper import CHAT, MESSAGES, user
from fixserve_compat.storage.serving import let_it_write, model_of, serve
from fixserve_compat.workloads.killing import restarts, server_pid
from fixserve_compat.workloads.requests import require, words

pytestmark = pytest.mark.full
RELEASES = {"mlx-lm": None, "llama-server": "9222"}
NO_DISK = {"FIXSERVE_DISK_CACHE_BYTES": "0"}
WITH_THE_DATE = (
    "{{ strftime_now('%d %b %Y') }}{% for m in messages %}"
    "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)


@pytest.fixture(scope="module", params=RELEASES)
def served(request, testbed):
    with (
        testbed(RELEASES[request.param], request.param).patched() as lab,
        serve(lab, model_of(lab, "dense"), gateway=True, context=32768, variables=NO_DISK) as it,
    ):
        yield it


def status_of(server):
    return server.get("/fixserve/status").events[0]


def rows_of(server):
    eventually(lambda: not status_of(server)["requests"]["running"])
    return status_of(server)["requests"]["recent"]


def fix_in(server, name):
    fixes = status_of(server)["servers"][0]["fixes"]
    return next(fix for fix in fixes if fix["id"].endswith(f".{name}"))


def prose(topic, sentences):
    return " ".join(
        f"Note {number} on {topic} says {number * 7919}." for number in range(sentences)
    )


def wait_for_a_prefill(server, tokens=0):
    def is_reading():
        running = status_of(server)["requests"]["running"]
        return any(
            row["state"] == "reading" and (row["read_tokens"] or 0) >= tokens for row in running
        )

    eventually(is_reading, pause=0.005)


def test_a_prompt_that_was_left_unfinished_is_no_eviction(served):
    server = served.server
    chat = [user(f"Left. {words(4500, 1)}")]
    with closing(server.connection()) as connection:
        connection.request("POST", CHAT, json.dumps(served.body(chat)), server.headers)
        wait_for_a_prefill(server)
    left = rows_of(server)[0]
    assert (left["status"], left["seconds"] > 0) == (None, True)
    assert (left["computed_tokens"] or 0) < 4500
    require(served.ask(chat))
    assert rows_of(server)[0]["miss"]["kind"] == "unfinished"


def test_llama_cpp_ends_a_reply_when_its_stream_is_left(labs):
    """If a later collection of garbage ended it, that could deadlock the next request."""
    lab = labs("llama-cpp", "0.3.16")
    with serve(lab, model_of(lab, "dense"), context=32768, variables=NO_DISK) as it:
        body = it.body([user("Go on.")], stream=True, max_tokens=30_000, logprobs=False)
        for _ in range(3):
            with closing(it.server.connection()) as connection:
                connection.request("POST", CHAT, json.dumps(body), it.server.headers)
                with connection.getresponse() as stream:
                    stream.read(2000)
            assert rows_of(it.server)[0]["generated_tokens"]


def test_a_prompt_that_is_sent_twice_at_once_is_no_eviction(served):
    chat = [user(f"Twice. {words(200, 2)}")]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: require(served.ask(chat, max_tokens=200)), range(2)))
    kinds = {row["miss"]["kind"] for row in rows_of(served.server)[:2] if row["miss"]}
    assert "new" in kinds
    assert kinds <= {"new", "unfinished"}


def test_a_change_early_in_a_prompt_is_no_new_conversation(served):
    def cause_after(*chats):
        for chat in chats:
            require(served.ask(chat))
        return rows_of(served.server)[0]["miss"]["cause"]

    def with_a_clock(clock, question):
        return [{"role": "system", "content": f"{clock} {prose('pears', 30)}"}, user(question)]

    cause = cause_after(with_a_clock("10:00", "Why?"), with_a_clock("10:01", "And how?"))
    assert cause == "the system prompt changed at character 5"
    cause = cause_after(*([user(f"A {word} day. {prose('figs', 30)}")] for word in ("fine", "wet")))
    assert cause == "the user's message in turn 1 changed at character 3"
    assert cause_after([user(prose("walnuts and their shells", 30))]) == "a new conversation"


def test_each_failure_has_a_row_with_its_code_and_its_reason(served):
    server = served.server
    body = served.body([user("A secret.")])
    # llama-server's own refusals have no code, and name the field only in their message.
    is_native = served.lab.environment.binary is not None
    refusal = ("invalid_request", "was refused") if is_native else ("invalid_value", "field n ")
    for path, data, code, reason in (
        (f"/v1{CHAT}", body, "not_found", "ends in /v1, once"),
        (CHAT, b'{"secret": ', "invalid_json", "not a valid JSON"),
        (CHAT, body | {"n": 1000, "user": "secret"}, *refusal),
        (MESSAGES, body | {"messages": [user(words(40_000))]}, "context_length_exceeded", "32,768"),
    ):
        status = server.post(path, data).status
        row = rows_of(server)[0]
        assert (row["api"], row["status"], row["error"]["code"]) == (path, status, code)
        assert reason in row["error"]["reason"]
    assert "secret" not in json.dumps(status_of(server))
    assert "context_length_exceeded: The prompt has" in run(FIXSERVE, "status", server.url).stdout


def test_a_suspended_server_is_not_answering(served):
    pid = server_pid(served.server)
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: status_of(served.server)["child"]["state"] == "not answering")
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: status_of(served.server)["child"]["state"] == "ready")


def test_a_restart_has_its_time_and_cause_and_an_idle_one_retries_nothing(served):
    server = served.server
    before = time.time()
    os.kill(server_pid(server), signal.SIGKILL)
    eventually(lambda: restarts(server) == 1)
    (restart,) = status_of(server)["child"]["latest_restarts"]
    assert before <= restart["time"] <= time.time()
    assert "signal 9" in restart["cause"]
    supervision = fix_in(server, "supervision")
    assert supervision["events"] == {"restarted": 1}
    assert "signal 9" in supervision["latest"]["restarted"]
    assert "crash" in supervision["symptom"]


@pytest.mark.parametrize("name", RELEASES)
def test_a_new_date_is_named(labs, name):
    """The server's time zone is one in which it is a few seconds before midnight."""
    lab = labs(name, RELEASES[name])
    model = model_of(lab, "dense")
    chat = [user(words(300))]
    for seconds in (5 if lab.environment.binary else 15, 45, 120):
        midnight = int(time.time()) + seconds
        zone = time.strftime("XXX+%H:%M:%S", time.gmtime(midnight))
        variables = NO_DISK | {"TZ": zone}
        with serve(
            lab,
            model,
            "--chat-template",
            WITH_THE_DATE,
            fresh=True,
            gateway=True,
            variables=variables,
        ) as it:
            require(it.ask(chat))
            if time.time() < midnight:  # or else the machine was too busy
                time.sleep(midnight + 0.1 - time.time())
                require(it.ask([*chat, {"role": "assistant", "content": "fig"}, user("And?")]))
                assert rows_of(it.server)[0]["miss"]["kind"] == "date"
                return
    pytest.fail("The server never answered before midnight.")


def test_llama_server_with_two_names_and_a_template_that_drops_reasoning(labs):
    thought = {"type": "thinking", "thinking": words(300), "signature": ""}
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Two figs."}
    task = [user("Look."), {"role": "assistant", "content": [thought, use]}, user([result])]
    with asking(labs("llama-server"), "-np", 1, "-cram", 0, variables=NO_DISK) as ask:
        assert status_of(ask.server)["servers"][0]["version"] == "1.0.0"
        fields = {"tools": [helper.ANTHROPIC_TOOL], "max_tokens": 1}
        ask(MESSAGES, task, **fields)
        ask(MESSAGES, [*task, {"role": "assistant", "content": "Done."}, user("And?")], **fields)
        eventually(lambda: rows_of(ask.server)[0]["miss"]["kind"] == "reasoning")

        for model, seed in (("one", 1), ("two", 2), ("one", 1)):
            ask(CHAT, f"{seed} {prose(model * 9, 20)}", model=model, max_tokens=1)
        eventually(lambda: rows_of(ask.server)[0]["miss"]["kind"] == "evicted")
        assert {row["served_by"] for row in rows_of(ask.server)} == {
            status_of(ask.server)["model"]["id"]
        }


def test_llama_server_is_not_said_to_evict_where_that_was_not_seen(labs):
    with asking(labs("llama-server", "9222"), "-np", 1, "-cram", 1, variables=NO_DISK) as ask:
        for topic in ("figs", "walnuts and their shells", "figs"):
            ask(CHAT, prose(topic, 200), max_tokens=1)
        time.sleep(0.5)  # the prompts' tokens are compared after the reply
        miss = rows_of(ask.server)[0]["miss"]
        assert (miss["kind"], "--cache-ram" in miss["remedy"]) == ("unknown", True)


def test_mlx_lm_counts_as_its_usage_does_after_a_kill_and_with_several_choices(labs):
    lab = labs("mlx-lm")
    start = [user(words(1200))]
    longer = [*start, {"role": "assistant", "content": "fig"}, user(words(2800, 1))]
    with serve(lab, model_of(lab, "dense"), gateway=True) as served, ThreadPoolExecutor(1) as pool:
        server = served.server
        require(served.ask(start))
        let_it_write(lab)
        pid = server_pid(server)
        asked = pool.submit(served.ask, longer)
        wait_for_a_prefill(server, 1200)
        os.kill(pid, signal.SIGKILL)
        reply = require(asked.result())
        row = rows_of(server)[0]
        assert (row["source"], row["reused_tokens"]) == ("disk", reply.cached_tokens)
        assert row["reused_tokens"] + row["computed_tokens"] == reply.usage["prompt_tokens"]
        assert ["signal 9" in cause for cause in row["retried_after"]] == [True]
        assert fix_in(server, "supervision")["events"] == {"restarted": 1, "retried": 1}

        reply = require(served.ask(start, n=3))
        row = rows_of(server)[0]
        assert row["generated_tokens"] == reply.usage["completion_tokens"] == 24
        assert row["reused_tokens"] == reply.cached_tokens
        seconds = row["seconds"] - row["first_token_seconds"]
        assert row["tokens_per_second"] == pytest.approx(23 / seconds, rel=0.02)
