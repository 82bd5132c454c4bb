"""No door opens that the bare server keeps shut. Every address here is one of this machine's."""

import stat
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from support import FIXSERVE, eventually, run, started, write
from tiers import COMPILED_SERVERS, tiered

from fixserve_compat.harness.live import free_port
from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.llama_server import serving as llama_server
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.soak.subjects import SUBJECTS
from fixserve_compat.workloads.killing import server_pid

ASK = [{"role": "user", "content": "Hi"}]
# Upstream takes any host for public that it does not know as local. This one stays on loopback.
PUBLIC = "LOCALHOST"


def status_and_origin(server, method, path, headers, body=None):
    with closing(server.connection()) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.getheader("Access-Control-Allow-Origin")


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "variables", "config"),
    [
        (["--tools", "all"], {}, ""),
        (["--agent", "--log-disable"], {}, ""),
        ([], {"LLAMA_ARG_UI_MCP_PROXY": "1"}, ""),
        ([], {}, "tools = all\n"),
    ],
)
def test_tools_on_a_public_address_need_a_key(testbed, tmp_path, flags, variables, config):
    binary = testbed(server="llama-server").environment.binary
    write(tmp_path / "config/llama.cpp/config.ini", config)
    arguments = ("-m", tiny_gguf("dense"), "--host", PUBLIC, "--port", free_port(), *flags)
    assert run(binary, *arguments, env=variables).returncode == 1
    done = run(FIXSERVE, "--binary", binary, "llama-server", *arguments, env=variables)
    assert (done.returncode, "without an API key" in done.stderr) == (1, True)
    assert "listening" not in done.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    "origins", [(), ("--cors-origins", "http://app.test"), ("--cors-origins", "*")]
)
def test_hosts_and_origins_are_judged_as_upstream_does(labs, origins):
    flags = ("--tools", "get_info", "--api-key", "sesame", "--host", PUBLIC, *origins)
    key = {"Authorization": "Bearer sesame"}
    callers = [
        key | {"Host": host} | more
        for host in ("localhost:1", "[::1]", "app.test", "rebound.test", "127.0.0.1.test")
        for more in ({}, {"Origin": "http://app.test"}, {"Origin": "http://evil.test"})
    ]
    callers += [{}, key | {"Sec-Fetch-Site": "cross-site"}]
    seen = []
    for lab in (labs("llama-server", bare=True), labs("llama-server")):
        with llama_server.serve(lab, *flags) as server:
            asked = (("GET", "/tools", None), ("POST", "/tokenize", "{}"), ("OPTIONS", "/", None))
            seen.append(
                [
                    status_and_origin(server, m, p, c, body)[0]
                    for c in callers
                    for m, p, body in asked
                ]
            )
            own = [status_and_origin(server, "GET", "/fixserve/status", c)[0] for c in callers]
    assert seen[0] == seen[1]
    assert own == seen[0][::3]
    assert (403 in own) == ("*" not in origins)


@pytest.mark.full
def test_a_client_on_the_network_may_name_any_host(labs):
    """The rule is for loopback only. A Unix socket stands in for the network here."""
    lab = labs("llama-server")
    flags = ("--tools", "get_info", "--api-key", "sesame", "--host", "127.0.0.1,public.sock")
    with llama_server.serve(lab, *flags) as server:
        caller = {"Authorization": "Bearer sesame", "Host": "mac.lan:8080"}
        assert status_and_origin(server, "GET", "/tools", caller)[0] == 403
        server.unix_socket = str(lab.directory / "public.sock")
        assert status_and_origin(server, "GET", "/tools", caller)[0] == 200


@pytest.mark.parametrize("name", tiered(SUBJECTS, full=COMPILED_SERVERS))
def test_only_the_gateway_reaches_the_child_and_no_page_posts_text(labs, name):
    with SUBJECTS[name].start(lab := labs(name)) as server:
        child = psutil.Process(server_pid(server))
        assert child.net_connections("inet") == []
        (path,) = {Path(c.laddr) for c in child.net_connections("unix") if c.laddr}
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        if name in ("mlx-vlm", "llama-cpp"):
            body = {"messages": ASK, "max_tokens": 1, "model": SUBJECTS[name].model(lab)}
            server.headers["Origin"] = "http://evil.test"
            statuses = []
            for kind in ("application/json", "text/plain", "application/x-www-form-urlencoded"):
                server.headers["Content-Type"] = kind
                statuses.append(server.post("/v1/chat/completions", body).status // 100)
            assert statuses == [2, 4, 4]
    eventually(lambda: not path.parent.exists())


def test_the_current_folder_runs_no_code_and_errors_keep_to_the_origins(labs, tmp_path):
    lab = labs("mlx-lm")
    for module in ("random", "json", "runpy", "linecache", "mlx_lm"):
        write(tmp_path / f"{module}.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    launch = (FIXSERVE, "--python", lab.environment.python, "mlx-lm")
    flags = ("--model", tiny_model(lab, "dense"), "--allowed-origins", "http://app.test")
    with started(tmp_path, *launch, *flags) as server:
        assert not (tmp_path / "ran").exists()
        for origin, allowed in (("http://app.test", "http://app.test"), ("http://evil.test", None)):
            answer = status_and_origin(server, "POST", "/v1/completions", {"Origin": origin}, "{")
            assert answer == (400, allowed)
