"""A server that stays on: its key, and its sleep."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from support import FIXSERVE, eventually, run, started
from tiers import tiered

from fixserve_compat import LiveServer
from fixserve_compat.storage.restarts import chat
from fixserve_compat.storage.serving import model_of, serve
from fixserve_compat.workloads.killing import server_pid
from fixserve_compat.workloads.requests import require

RELEASES = {"mlx-lm": None, "mlx-vlm": None, "llama-cpp": "0.3.16", "llama-server": "9222"}
EACH = tiered(RELEASES, full=["mlx-lm", "mlx-vlm", "llama-cpp"])
KEY = "the-key-of-fixserve"
CHAT = "/v1/chat/completions"
POLLS = ("/health", "/v1/models", "/metrics", "/fixserve/status", "/fixserve/metrics")


@pytest.fixture
def lab(labs, name):
    return labs(name, RELEASES[name])


def answer_to(server, method, path, headers=None, body=None):
    with closing(server.connection()) as connection:
        data = body and json.dumps(body)
        connection.request(
            method, path, data, {"Content-Type": "application/json", **(headers or {})}
        )
        response = connection.getresponse()
        response.body = response.read()
        return response


def status_of(server):
    return server.get("/fixserve/status").events[0]


def wait_until_asleep(server):
    """Poll all along, which must not keep the server awake."""

    def is_asleep():
        for path in POLLS:
            assert server.get(path).status in (200, 404)
        return status_of(server)["child"]["pid"] is None

    eventually(is_asleep, seconds=90, pause=0.1)


def assert_the_key_guards_all(served):
    server = served.server
    stranger = LiveServer(server.port)
    message = {"model": served.model or "default_model", "messages": chat(1)[1:], "max_tokens": 2}
    for wrong in ({}, {"Authorization": f"Bearer {KEY}x"}, {"x-api-key": KEY[:-1]}):
        for method, path in (
            *(("POST", path) for path in (CHAT, "/v1/messages", "/health", "/tokenize")),
            *(("GET", path) for path in (*POLLS[1:], "/", "/v1/health", "/health/../v1/models")),
            ("OPTIONS", CHAT),
        ):
            body = message if method == "POST" else None
            assert answer_to(stranger, method, path, wrong, body).status == 401, (method, path)
    assert answer_to(stranger, "GET", "/health").status in (200, 404)  # llama-cpp has none
    assert b"<html" in answer_to(stranger, "GET", "/fixserve/").body
    preflight = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    assert answer_to(stranger, "OPTIONS", CHAT, preflight).status == 204
    return stranger, message


@pytest.mark.parametrize("name", EACH)
def test_a_key_guards_a_server_that_sleeps_and_resumes_from_the_disk(lab):
    variables = {"FIXSERVE_API_KEY": KEY, "FIXSERVE_IDLE_SECONDS": "1"}
    model = model_of(lab, "dense")
    ready = None if lab.environment.server.name == "llama-cpp" else "/health"
    with serve(lab, model, gateway=True, variables=variables, ready=ready) as served:
        server = served.server
        server.headers["Authorization"] = f"Bearer {KEY}"
        first = require(served.ask(chat(12)))
        listed = server.get("/v1/models").events
        child = psutil.Process(server_pid(server))
        assert KEY not in repr((child.cmdline(), child.environ()))

        wait_until_asleep(server)
        assert not child.is_running()
        stranger, message = assert_the_key_guards_all(served)
        assert server.get("/v1/models").events[0]["data"][0]["id"] == listed[0]["data"][0]["id"]
        status = status_of(server)
        assert (status["child"]["state"], status["child"]["sleeps"]) == ("asleep", 1)
        assert status["requests"]["recent"][0]["error"]["code"] == "invalid_api_key"
        assert "server: asleep" in run(FIXSERVE, "status", server.url, env=variables).stdout

        with ThreadPoolExecutor(2) as pool:
            other = pool.submit(
                answer_to, stranger, "POST", "/v1/messages", {"x-api-key": KEY}, message
            )
            again = require(served.ask(chat(13)))
        assert (
            other.result().status,
            again.cached_tokens >= first.usage["prompt_tokens"] - 32,
        ) == (200, True)
        status = status_of(server)
        assert (status["child"]["restarts"], status["saved"]["by_source"]["disk"] > 0) == (0, True)
        assert status["prompt_tokens"]["computed"] >= first.usage["prompt_tokens"]
    assert KEY not in lab.log()


@pytest.mark.parametrize("name", ["llama-server"])
def test_a_long_reply_keeps_it_awake_and_a_signal_ends_it_asleep(lab):
    with serve(lab, model_of(lab, "dense"), variables={"FIXSERVE_IDLE_SECONDS": "1"}) as served:
        server = served.server
        pid = server_pid(server)
        os.kill(pid, signal.SIGSTOP)
        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(served.ask, chat(2))
            time.sleep(2)
            os.kill(pid, signal.SIGCONT)
            require(asked.result())
        assert (server_pid(server), status_of(server)["child"]["sleeps"]) == (pid, 0)
        wait_until_asleep(server)
        os.kill(server.process.pid, signal.SIGTERM)
        assert eventually(lambda: server.process.poll() is not None)


@pytest.mark.parametrize("name", ["llama-server"])
def test_the_servers_own_key_holds_while_it_sleeps(lab):
    variables = {"FIXSERVE_IDLE_SECONDS": "1"}
    with serve(lab, model_of(lab, "dense"), "--api-key", "own", variables=variables) as served:
        server = served.server
        stranger = LiveServer(server.port)
        server.headers["Authorization"] = "Bearer own"
        awake = [each.get("/slots").status for each in (server, stranger)]
        wait_until_asleep(server)
        assert [each.get("/slots").status for each in (server, stranger)] == awake == [200, 401]
        assert stranger.chat(chat(2)).status == 401
        assert status_of(server)["child"]["state"] == "asleep"


@pytest.mark.parametrize("name", ["llama-server"])
def test_with_both_keys_a_client_needs_only_that_of_fixserve(lab):
    variables = {"FIXSERVE_API_KEY": KEY}
    with serve(lab, model_of(lab, "dense"), "--api-key", "own", variables=variables) as served:
        for key, status in ((KEY, 200), ("own", 401)):
            served.server.headers["Authorization"] = f"Bearer {key}"
            assert served.ask(chat(2)).status == status


@pytest.mark.parametrize("name", ["llama-server"])
def test_only_a_public_address_without_a_key_gets_a_warning(lab, tmp_path):
    def warns(host, *own_flags):
        command = ["--binary", lab.environment.binary, *own_flags, "llama-server"]
        command += ["-m", model_of(lab, "dense"), "--host", host]
        with started(tmp_path, FIXSERVE, *command) as server:
            return "has no API key" in server.process.log()

    assert (warns("0.0.0.0"), warns("127.0.0.1")) == (True, False)
    assert not warns("0.0.0.0", "--api-key", KEY, "--disable", "*")


@pytest.mark.parametrize("name", ["llama-server"])
def test_a_key_is_never_silently_left_out_nor_shown(lab, tmp_path):
    server = ("--binary", lab.environment.binary, "llama-server", "-m", "none.gguf")
    for arguments, words in (
        (("--api-key", KEY, "--in-process", *server), "needs the gateway"),
        (("--api-key", KEY, "run", "true"), "needs the gateway"),
        (("--api-key", "", *server), "--api-key must be"),
        (("--api-key", f"{KEY}\u2019", *server), "--api-key must be"),
    ):
        done = run(FIXSERVE, *arguments)
        assert (done.returncode, words in done.stderr, KEY in done.stderr) == (2, True, False)
    (tmp_path / "fixserve.toml").write_text('api_key = "of-a-repository"')
    assert "would set the API key" in run(FIXSERVE, *server, cwd=tmp_path).stderr
