"""Healthy servers are left alone, and sick ones restarted. A GPU's part is injected throughout."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import anthropic
import pytest
from gpu_faults import set_fault, variables_for
from support import eventually

from fixserve.gateway.blame import FIRST_REFUSAL_SECONDS, Blame
from fixserve_compat.bench.stalling import begin
from fixserve_compat.harness.live import free_port
from fixserve_compat.llama_cpp import serving as llama_cpp
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.llama_server.cases.crashes import KILLER
from fixserve_compat.llama_server.serving import GREEDY_WORDS, USUAL_FLAGS
from fixserve_compat.llama_server.source import RPC_WORKER
from fixserve_compat.mlx_lm import serving as mlx_lm
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_vlm import serving as mlx_vlm
from fixserve_compat.soak.subjects import SUBJECTS
from fixserve_compat.workloads.killing import restarts, server_pid
from fixserve_compat.workloads.requests import words

pytestmark = pytest.mark.full

IMPATIENT = {"FIXSERVE_STALL_SECONDS": "1"}
ASK = [{"role": "user", "content": "Hi"}]
SERVERS = {"mlx-lm": None, "mlx-vlm": None, "llama-cpp": None, "llama-server": "9222"}


def injected(lab, **more):
    return {"fresh": True, "variables": variables_for(lab) | IMPATIENT | more}


def start(lab, **more):
    subject = SUBJECTS[lab.environment.server.name]
    kind = {"kind": "dense"} if subject.kind else {}
    return subject.serve(lab, **kind, **injected(lab, **more))


def chat(lab, server, **settings):
    model = SUBJECTS[lab.environment.server.name].model(lab)
    return partial(server.chat, ASK, model=model, **{"max_tokens": 4, **GREEDY_WORDS, **settings})


@pytest.mark.parametrize("name", SERVERS)
def test_bare_a_server_stays_sick_after_a_gpus_error(labs, name):
    with start(lab := labs(name, SERVERS[name], bare=True)) as server:
        assert (ask := chat(lab, server))().ok
        set_fault(lab, "error")
        assert [ask().ok, ask().ok] == [False, False]


@pytest.mark.parametrize("name", SERVERS)
def test_a_slow_gpu_is_left_alone_and_a_sick_or_hung_one_restarted(labs, name):
    # Hang detection once depended on this fix.
    off = {"FIXSERVE_DISABLE": "cached-tokens"} if name == "llama-cpp" else {}
    with start(lab := labs(name, SERVERS[name]), **off) as server:
        right = (ask := chat(lab, server))().text
        set_fault(lab, "slow 0.4")
        assert (ask(max_tokens=8).ok, restarts(server)) == (True, 0)
        for count, fault in enumerate(("error", "hang"), 1):
            set_fault(lab, fault)
            reply = ask()
            assert (reply.ok, reply.text, restarts(server)) == (True, right, count), fault


def test_a_stream_goes_on_after_a_gpus_error(labs):
    with start(lab := labs("llama-server", "9222")) as server:
        body = {"prompt": "Hi", "max_tokens": 30, "stream": True, **GREEDY_WORDS}
        right, once = server.post("/v1/completions", body), threading.Lock()
        set_fault(lab, "slow 0.02")
        reply = server.post(
            "/v1/completions", body, lambda: once.acquire(False) and set_fault(lab, "error")
        )
        assert (reply.ok, reply.text, restarts(server)) == (True, right.text, 1)


def test_only_a_request_that_causes_the_error_is_refused(labs):
    with start(lab := labs("llama-server", "9222")) as server:
        set_fault(lab, "poison")
        reply = server.complete(words(200), max_tokens=1)
        assert (reply.status, reply.error["code"]) == (400, "request_kills_server")
        assert chat(lab, server)().ok
        # A restart does not help here, so there is only one, and the server's own error stands.
        before = restarts(server)
        set_fault(lab, "always")
        replies = [chat(lab, server)() for _ in range(3)]
        assert [(r.status, "Compute error" in r.error["message"]) for r in replies] == [
            (500, True)
        ] * 3
        assert restarts(server) == before + 1


def test_a_step_that_only_seemed_to_hang_gets_more_time_and_no_refusal(labs):
    with start(lab := labs("llama-server", "9222")) as server:
        server.complete("Hi", max_tokens=1)
        set_fault(lab, "slow 2.6")
        reply = server.complete("Ho", max_tokens=1, **GREEDY_WORDS)
        assert (reply.ok, restarts(server) > 0) == (True, True)


def test_a_slow_model_is_left_alone_without_slots_and_behind_a_router(labs):
    lab = labs("llama-server", "9222")
    (models := lab.directory / "models").mkdir()
    (models / "tiny.gguf").symlink_to(llama_cpp.tiny_gguf("dense"))
    for flags in (("-m", models / "tiny.gguf", "--no-slots"), ("--models-dir", models)):
        set_fault(lab, "slow 0")
        with lab.serve(*flags, "-c", 512, "--no-warmup", *USUAL_FLAGS, **injected(lab)) as server:
            set_fault(lab, "slow 0.5")
            reply = server.complete("Hi", model="tiny", max_tokens=6, **GREEDY_WORDS)
            assert (reply.ok, restarts(server)) == (True, 0), flags
            assert "supervision retried" not in server.process.log()


def test_a_hung_decode_is_seen_though_the_server_answers_and_pings(labs):
    """The newest build, with a worker that stands in for the GPU and is frozen."""
    lab, port = labs("llama-server"), free_port()
    command = [Path(lab.environment.binary).with_name(RPC_WORKER), "-p", str(port), "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as worker:
        try:
            time.sleep(0.3)
            flags = ("--rpc", f"127.0.0.1:{port}", "-ngl", 99, "--sse-ping-interval", 1)
            with llama_server.serve(
                lab, *flags, variables={"FIXSERVE_STALL_SECONDS": "3"}
            ) as server:
                body = {"prompt": "Hi", "max_tokens": 300, "stream": True, **GREEDY_WORDS}
                right, once = server.post("/v1/completions", body), threading.Event()

                def freeze():
                    if not once.is_set():
                        worker.send_signal(signal.SIGSTOP)
                        once.set()

                with ThreadPoolExecutor() as pool:
                    reply = pool.submit(server.post, "/v1/completions", body, freeze)
                    once.wait(30)
                    assert server.get("/slots").status == 200
                    eventually(lambda: restarts(server) == 1, pause=0.2)
                    worker.send_signal(signal.SIGCONT)
                assert (reply.result().ok, reply.result().text) == (True, right.text)
        finally:
            worker.kill()


def test_mlx_lm_may_download_and_prefill_with_a_draft_at_leisure(labs):
    lab = labs("mlx-lm")
    (lab.directory / "download").write_text("2")
    flags = ("--draft-model", tiny_model(lab, "draft"), "--prefill-step-size", 16)
    with mlx_lm.serve(lab, *flags, ready=None, **injected(lab)) as server:
        assert server.get("/fixserve/status").events[0]["child"]["state"] == "starting"
        assert server.complete("Hi", max_tokens=1).ok
        set_fault(lab, "slow 0.25")
        assert server.complete(words(110), max_tokens=1).ok
        set_fault(lab, "slow 0")
        (lab.directory / "download").write_text("3")
        other = {"model": tiny_model(lab, "hybrid"), "draft_model": None}
        assert server.complete("Hi", max_tokens=1, **other).ok
        assert (restarts(server), server.process.log().count("downloading")) == (0, 3)


def test_mlx_vlm_loads_on_demand_reports_a_crash_and_finishes_on_sigterm(labs):
    lab = labs("mlx-vlm")
    (lab.directory / "download").write_text("3")
    with lab.serve("--host", "127.0.0.1", **injected(lab)) as server, ThreadPoolExecutor() as pool:
        body = mlx_vlm.question(lab, "Hi")
        loading = pool.submit(mlx_vlm.ask, server, body)
        eventually(lambda: "downloading" in server.process.log())
        assert (server.get("/fixserve/status").status, loading.done()) == (200, False)
        assert (loading.result().ok, restarts(server)) == (True, 0)

        (lab.directory / "download").unlink()
        set_fault(lab, "slow 0.05")
        client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        stream = client.messages.create(
            model=body["model"], messages=ASK, max_tokens=99, stream=True
        )
        next(event for event in stream if event.type == "content_block_delta")
        os.kill(server_pid(server), signal.SIGKILL)
        with pytest.raises(anthropic.APIStatusError, match="broke off"):
            list(stream)

        assert mlx_vlm.ask(server, body).ok
        set_fault(lab, "slow 0.3")
        once = threading.Lock()

        def terminate():
            if once.acquire(False):
                os.kill(server.process.pid, signal.SIGTERM)

        reply = mlx_vlm.ask(server, body | {"stream": True, "max_tokens": 40}, terminate)
        assert (reply.ok, len(reply.text.split())) == (True, 40)
        eventually(lambda: server.process.poll() is not None)


def test_an_unread_reply_is_no_hang_and_the_status_answers_during_a_restart(labs):
    lab = labs("llama-cpp")
    flags = ("--embedding", True, "--api_key", "sesame")
    with llama_cpp.serve(lab, *flags, **injected(lab)) as server:
        body, key = {"input": [words(500)] * 12}, "Authorization: Bearer sesame\r\n"
        headers = f"{key}Content-Type: application/json\r\n"
        with begin(server, body, path="/v1/embeddings", headers=headers) as unread:
            assert unread.recv(12) == b"HTTP/1.1 200"
            time.sleep(2.5)
            server.headers["Authorization"] = "Bearer sesame"
            assert server.post("/v1/embeddings", {"input": "a"}).status == 200
        assert restarts(server) == 0

        set_fault(lab, "slow 0")
        os.kill(server_pid(server), signal.SIGKILL)
        eventually(lambda: "restart in" in server.process.log())
        server.headers["Authorization"] = "Bearer wrong"
        assert server.get("/fixserve/metrics").status == 401
        server.headers["Authorization"] = "Bearer sesame"
        status = server.get("/fixserve/status").events[0]
        assert (status["child"]["state"], len(status["servers"][0]["fixes"]) > 5) == (
            "starting",
            True,
        )


def test_a_stream_is_not_blamed_for_crashes_that_it_outlives(labs):
    with start(lab := labs("llama-server", "9222")) as server:
        set_fault(lab, "slow 0.02")
        events = []

        def crash():
            events.append(None)
            if len(events) % 20 == 0 and len(events) <= 60:
                os.kill(server_pid(server), signal.SIGSEGV)

        body = {"prompt": "Hi", "max_tokens": 90, "stream": True, **GREEDY_WORDS}
        assert (server.post("/v1/completions", body, crash).ok, restarts(server)) == (True, 3)


def test_a_refusal_needs_proof_and_lapses():
    now = [0.0]
    blame = Blame(lambda: now[0])
    for _ in range(3):
        blame.note_crash(b"beside others", alone=False, untouched=False, advanced=False)
        blame.note_crash(b"after others", alone=True, untouched=False, advanced=False)
    assert [blame.seconds_refused(name) for name in (b"beside others", b"after others")] == [0, 0]
    refusals = []
    for _ in range(4):
        blame.note_crash(b"guilty", alone=True, untouched=True, advanced=False)
        refusals.append(blame.seconds_refused(b"guilty"))
        now[0] += refusals[-1]
        assert blame.seconds_refused(b"guilty") == 0
    assert refusals == [0, 60, 120, 240]


@pytest.mark.slow
def test_the_real_refusal_lapses(labs):
    lab = labs("llama-server", "9222")
    with llama_server.serve(lab, variables=lab.without("llama-server.grammar-guard")) as server:
        assert [server.post("/v1/completions", KILLER).status for _ in range(2)] == [400, 400]
        eventually(lambda: restarts(server) == 2)
        time.sleep(FIRST_REFUSAL_SECONDS)
        assert "120 s" in server.post("/v1/completions", KILLER).error["message"]
        eventually(lambda: restarts(server) == 3)
