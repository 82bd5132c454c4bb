"""llama-server in router mode, where a model may be absent, loading or hung."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from gpu_faults import set_fault, variables_for
from preloading import preloaded
from support import LLAMA_SERVER_RELEASES, eventually
from tiers import releases

from fixserve_compat import LiveServer
from fixserve_compat.agents.helper import HEARD, SECRET, helper, user
from fixserve_compat.llama_server.cases.images import ask_about_a_picture
from fixserve_compat.llama_server.cases.router import pid_of
from fixserve_compat.llama_server.serving import GREEDY_WORDS, USUAL_FLAGS, route, serve
from fixserve_compat.workloads.requests import words

# Injects a slow load: a process that starts while the file `gate` exists waits for it to go.
_GATE = """
#include <unistd.h>
__attribute__((constructor)) static void wait_at_gate(void) {
    while (!access("gate", F_OK)) usleep(20000);
}
"""


def state_of(server, model):
    entries = server.get("/v1/models").events[0]["data"]
    return next(entry["status"]["value"] for entry in entries if entry["id"] == model)


def change_state(server, model, action):
    assert server.post(f"/models/{action}", {"model": model}).status == 200
    eventually(lambda: state_of(server, model) == f"{action}ed")


def serve_scripted_model(lab, *flags):
    models = lab.directory / "models"
    models.mkdir()
    (models / "helper.gguf").symlink_to(helper() / "model.gguf")
    options = {"variables": {"LLAMA_CACHE": str(lab.directory)}}
    return lab.serve("--models-dir", models, "-c", 2048, *USUAL_FLAGS, *flags, **options)


# Qwen3.5's template refuses a late system message.
LATE_SYSTEM = [user("Hi"), {"role": "system", "content": SECRET}, user("And?")]


@pytest.mark.parametrize("version", releases(LLAMA_SERVER_RELEASES))
def test_a_chat_before_the_model_is_loaded_leaves_chat_history_on(labs, version):
    with serve_scripted_model(labs("llama-server", version), "--no-models-autoload") as server:
        early = server.chat(LATE_SYSTEM, model="helper")
        assert (early.status, early.error["message"]) == (400, "model is not loaded")
        change_state(server, "helper", "load")
        reply = server.chat(LATE_SYSTEM, model="helper", temperature=0)
        assert reply.text.endswith(HEARD), reply


def test_no_question_loads_a_model_that_the_request_would_not(labs):
    with serve_scripted_model(labs("llama-server", "9222")) as server:
        body = {"model": "helper", "messages": LATE_SYSTEM, "temperature": 0}
        assert server.post("/v1/chat/completions?autoload=false", body).status == 400
        assert state_of(server, "helper") == "unloaded"
        assert server.post("/v1/chat/completions", body).text.endswith(HEARD)


def in_conversation(server, name):
    client = LiveServer(server.port, server.process)
    client.headers["X-Conversation-Id"] = name
    return client


def stop(server, name):
    connection = server.connection()
    connection.request("DELETE", f"/v1/stream?conv_id={name}")
    assert connection.getresponse().status == 204
    connection.close()


@pytest.mark.full
@pytest.mark.parametrize("bare", [True, False], ids=["bare", "patched"])
def test_a_stream_can_be_stopped_and_asked_for_while_its_model_loads(labs, bare):
    lab = labs("llama-server", bare=bare)
    variables = preloaded(_GATE, lab.directory / "gate.so")
    body = {"model": "dense", "stream": True, "max_tokens": 20, **GREEDY_WORDS}
    with (
        route(lab, kinds=["dense"], images=False, variables=variables) as server,
        ThreadPoolExecutor() as pool,
    ):
        (lab.directory / "gate").touch()
        try:
            replies = {
                name: pool.submit(in_conversation(server, name).chat, [user("Hi")], **body)
                for name in ("stopped", "kept")
            }
            for name in replies:
                eventually(lambda: server.get(f"/v1/stream?conv_id={name}").status == 503, 10)  # noqa: B023
            stop(server, "stopped")
        finally:
            (lab.directory / "gate").unlink()
        stopped, kept = (reply.result() for reply in replies.values())
        assert (stopped.text, "cancelled by a stop" in stopped.error["message"]) == ("", True)
        assert server.get("/v1/stream?conv_id=stopped").status == 404
        assert kept.ok
        assert server.get("/v1/stream?conv_id=kept&from=0").text == kept.text


@pytest.mark.full
def test_a_stream_that_waits_for_the_kv_cache_can_be_stopped_and_asked_for(labs):
    lab = labs("llama-server")
    with serve(lab, "-np", 2, "-kvu", context=512) as server, ThreadPoolExecutor() as pool:
        pid = server.get("/fixserve/status").events[0]["child"]["pid"]
        body = {"stream": True, "max_tokens": 300, "ignore_eos": True, **GREEDY_WORDS}
        right = in_conversation(server, "earlier").complete(words(100), **body)
        server.get("/v1/stream?conv_id=none")
        os.kill(pid, signal.SIGSTOP)  # so that the first request keeps the pool
        try:
            replies = {}
            for name in ("first", "stopped", "kept"):
                replies[name] = pool.submit(
                    in_conversation(server, name).complete, words(100), **body
                )
                eventually(lambda: len(running(server)) == len(replies))
            again = pool.submit(server.get, "/v1/stream?conv_id=kept&from=0")
            stopping = pool.submit(stop, server, "stopped")
            assert "cancelled by a stop" in replies["stopped"].result(30).error["message"]
        finally:
            os.kill(pid, signal.SIGCONT)
        stopping.result()
        assert [replies["kept"].result().text, again.result().text] == [right.text] * 2


def running(server):
    return server.get("/fixserve/status").events[0]["requests"]["running"]


def test_a_model_that_hangs_is_loaded_again_and_the_others_stay(labs):
    """The hang is injected."""
    lab = labs("llama-server", "9222")
    variables = variables_for(lab) | {"FIXSERVE_STALL_SECONDS": "1"}
    with route(lab, kinds=["dense", "hybrid"], images=False, variables=variables) as server:
        body = {"max_tokens": 4, **GREEDY_WORDS}
        right = server.complete("Hi", model="dense", **body)
        assert server.complete("Hi", model="hybrid", **body).ok
        hung, other = pid_of(server, "dense"), pid_of(server, "hybrid")
        server.timeout = 40
        set_fault(lab, "hang")
        reply = server.complete("Hi", model="dense", **body)
        assert (reply.ok, reply.text) == (True, right.text)
        assert pid_of(server, "dense") != hung
        assert pid_of(server, "hybrid") == other


def test_an_image_does_not_abort_a_model_with_an_mtp_draft(labs):
    flags = ("--spec-type", "draft-mtp", "-np", 1)
    with route(labs("llama-server", "9222"), *flags, kinds=["mtp"]) as server:
        assert server.complete("Hi", model="mtp", max_tokens=4, **GREEDY_WORDS).ok
        pid = pid_of(server, "mtp")
        reply = ask_about_a_picture(server, 1, model="mtp", max_tokens=4)
        assert (reply.status, "draft-mtp" in json.dumps(reply.error)) == (400, True), reply
        assert pid_of(server, "mtp") == pid
