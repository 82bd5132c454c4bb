"""The gateway in front of the real llama-server, started as a user starts it."""

import gzip
import json
import os
import signal
import socket
import ssl
import subprocess
import urllib.request
from contextlib import closing, suppress

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from support import FIXSERVE, eventually, run, started

from fixserve.gateway import request_gate
from fixserve.host.selection import covers
from fixserve.protocol import sse
from fixserve_compat.harness.live import LiveServer, free_port
from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.llama_server.serving import GREEDY_WORDS, USUAL_FLAGS
from fixserve_compat.workloads.killing import child_of, restarts, server_pid

KEY = {"Authorization": "Bearer sesame"}
ENDLESS = {"prompt": "Hi", "ignore_eos": True, **GREEDY_WORDS}


@pytest.fixture(scope="module")
def binary(testbed):
    return testbed("9222", "llama-server").environment.binary


@pytest.fixture(scope="module")
def model():
    return ("-m", tiny_gguf("dense"), "-c", "32768", *USUAL_FLAGS)


@pytest.fixture(scope="module")
def command(binary, model):
    return (FIXSERVE, "--binary", binary, "llama-server", *model)


@pytest.fixture(scope="module")
def server(command, tmp_path_factory):
    with started(tmp_path_factory.mktemp("gateway"), *command, "--api_key", "sesame") as live:
        live.headers |= KEY
        yield live


def exchange(server, method, path, body=None, headers=KEY):
    with closing(server.connection()) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, dict(response.getheaders()), response.read()


def begin(server, body, length=None):
    """Send a completion, and leave its reply unread."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = "POST /completion HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
    return connection


def busy_slots(server):
    return sum(slot["is_processing"] for slot in server.get("/slots").events[0])


@pytest.mark.parametrize(
    ("method", "path", "body", "headers"),
    [
        ("GET", "/", None, {"Accept-Encoding": "gzip"}),
        ("HEAD", "/", None, {}),
        ("GET", "/props?x=%2F%20", None, KEY),
        ("GET", "/props", None, {"Origin": "http://app.test"}),
        ("GET", "/no/such//route", None, KEY),
        ("OPTIONS", "/v1/chat/completions", None, {"Origin": "http://app.test"}),
        ("POST", "/tokenize", '{"content": "é"}'.encode(), KEY | {"Origin": "http://app.test"}),
        ("POST", "/tokenize", b'{"content": "a"}', {"X-Api-Key": "sesame"}),
        ("POST", "/completion", b"{}", {"Authorization": "Bearer no", "Origin": "http://app.test"}),
        ("POST", "/v1/chat/completions", b'{"messages": [{}]}', KEY),
        ("POST", "/v1/slots/0?action=erase", None, KEY),
    ],
)
def test_a_reply_is_the_childs_own(server, method, path, body, headers):
    replies = [exchange(to, method, path, body, headers) for to in (server, child_of(server))]
    for _, received, _ in replies:
        for name in ("Date", "Keep-Alive", "Connection"):
            received.pop(name, None)
    assert replies[0] == replies[1]


def test_nothing_is_read_or_told_without_the_key(server):
    for path in ("/fixserve/status", "/fixserve/metrics"):
        assert exchange(server, "GET", path, headers={})[0] == 401
    # The body never comes, so this answer was given without it.
    assert exchange(server, "POST", "/completion", headers={"Content-Length": "99"})[0] == 401


def test_status_and_metrics_count_the_work(server, registry):
    before = server.get("/fixserve/status").events[0]["prompt_tokens"]
    for stream in (False, True):
        assert server.complete("One two three", max_tokens=1, stream=stream, **GREEDY_WORDS).ok
    after = server.get("/fixserve/status").events[0]["prompt_tokens"]
    assert {name: after[name] - before[name] for name in after} == {"computed": 4, "reused": 2}
    families = text_string_to_metric_families(server.get("/fixserve/metrics").events[0])
    active = next(family for family in families if family.name == "fixserve_fix_active")
    applied = {fix.id: covers(fix.affects, "9222") for fix in registry.fixes_of("llama-server")}
    assert {sample.labels["fix"]: sample.value for sample in active.samples} == applied
    assert "supervision" in run(FIXSERVE, "status", server.url, "--api-key", "sesame").stdout
    assert "One two" not in server.process.log()


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_work(server, stream):
    with begin(server, ENDLESS | {"stream": stream}):
        eventually(lambda: busy_slots(server) == 1)
    # Each answer of the server puts off its look at a waiting client by a second.
    eventually(lambda: not busy_slots(server), pause=1.5)


def test_what_is_past_a_limit_is_refused_at_once(server):
    with begin(server, {}, request_gate.MAX_BODY_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(100)
    bomb = gzip.compress(b" " * (request_gate.MAX_BODY_BYTES + 1), 1)
    assert (
        exchange(server, "POST", "/completion", bomb, KEY | {"Content-Encoding": "gzip"})[0] == 413
    )
    for depth in (200, 200_000):
        reply = server.post("/completion", b'{"prompt":%s}' % (b"[" * depth + b"]" * depth))
        assert (reply.status, reply.error["code"]) == (400, "invalid_json")
    assert server.complete("Hi", max_tokens=1, **GREEDY_WORDS).ok
    assert restarts(server) == 0


def test_a_body_as_large_as_an_agents_with_images_passes(server):
    assert server.complete("Hi", max_tokens=1, user="x" * 30_000_000, **GREEDY_WORDS).ok


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_child_outlives_the_gateway(command, tmp_path, number):
    with started(tmp_path, *command) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert server_pid(server) in [member.pid for member in family]
        server.process.send_signal(number)
        assert server.process.wait(30) == (-number if number == signal.SIGKILL else 0)

        def is_gone(member):
            with suppress(psutil.NoSuchProcess):
                return member.status() == psutil.STATUS_ZOMBIE
            return True

        eventually(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["-m", "no-such.gguf"], 1, "no model file at 'no-such.gguf'"),
        (["--no-such-flag"], 1, "invalid argument: --no-such-flag"),
        (["--help"], 0, "--ctx-size"),
        (["--port", "http"], 2, "port must be a number"),
    ],
)
def test_a_server_that_cannot_start_says_why(binary, flags, status, message):
    done = run(FIXSERVE, "--binary", binary, "llama-server", "--port", free_port(), *flags)
    assert (done.returncode, message in done.stdout + done.stderr) == (status, True)


def test_a_port_in_use_or_a_missing_binary_is_explained(command, server):
    assert "Choose another --host or --port" in run(*command, "--port", server.port).stderr
    assert "--binary PATH" in run(FIXSERVE, "llama-server", env={"PATH": ""}).stderr


def test_requests_wait_for_a_restart(command, tmp_path):
    with started(tmp_path, *command) as server:
        for count in (1, 2):
            os.kill(server_pid(server), signal.SIGSEGV)
            assert server.complete("Hi", max_tokens=2, **GREEDY_WORDS).ok
            assert restarts(server) == count


def test_a_long_prefill_is_progress(binary, model, tmp_path):
    launch = (FIXSERVE, "--stall-seconds", "1", "--binary", binary, "llama-server", *model)
    with started(tmp_path, *launch, "-b", "256") as server:
        reply = server.complete(" apple" * 9000, max_tokens=1, **GREEDY_WORDS)
        assert (reply.ok, restarts(server)) == (True, 0)


def test_in_process_means_no_gateway(binary, model, tmp_path):
    launch = (FIXSERVE, "--in-process", "--binary", binary, "llama-server", *model)
    with started(tmp_path, *launch) as server:
        assert psutil.Process(server.process.pid).name() == "llama-server"
        assert "no fix" in server.process.log()


def test_it_listens_where_the_variables_say(command, tmp_path):
    port, path = free_port(), tmp_path / "s.sock"
    variables = {"HOST": f"127.0.0.1,{path.name}", "PORT": str(port), "API_PREFIX": "/llm"}
    environment = os.environ | {f"LLAMA_ARG_{name}": value for name, value in variables.items()}
    with subprocess.Popen(command, env=environment, cwd=tmp_path) as process:
        try:
            server = LiveServer(port)
            server.wait_until_ready("/llm/health")
            assert server.post("/llm/v1/completions", {"prompt": "a", "grammar": "("}).status == 400
            assert server.get("/llm/fixserve/status").status == 200
            assert path.is_socket()
        finally:
            process.terminate()


def test_it_serves_tls_with_the_servers_certificate(command, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    subject = ("-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost")
    files = ("-keyout", key, "-out", certificate)
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files, check=True)
    flags = ("--ssl-key-file", key, "--ssl-cert-file", certificate, "--port", str(port))
    context = ssl.create_default_context(cafile=certificate)

    def tokens():
        with suppress(OSError):
            url, body = f"https://localhost:{port}/tokenize", b'{"content": " apple"}'
            return json.load(urllib.request.urlopen(url, body, context=context))["tokens"]

    with subprocess.Popen([*command, *flags]) as process:
        try:
            assert eventually(tokens) == [11977]
        finally:
            process.terminate()


@settings(max_examples=300)
@given(st.lists(st.sampled_from([b"\n", b"\r\n", b"\r", b"data: {}", b":", b"\xff"])), st.data())
def test_events_do_not_depend_on_how_a_stream_is_cut(pieces, data):
    stream, whole, cut = b"".join(pieces), sse.Splitter(), sse.Splitter()
    places = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    chunks = [stream[a:b] for a, b in zip([0, *places], [*places, None], strict=True)]
    events = [event for chunk in chunks for event in cut.feed(chunk)]
    assert events == whole.feed(stream)
    assert b"".join(events) + cut.rest == stream
    assert all(isinstance(sse.parse(event), dict) for event in events)
