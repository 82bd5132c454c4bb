"""A simulation of macOS's silent ports, kills for memory and lack of a memory limit."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import like_a_mac
import pytest
from support import FIXSERVE, eventually, run, write

from fixserve_compat.llama_server.serving import GREEDY_WORDS, serve
from fixserve_compat.workloads.killing import restarts, server_pid

pytestmark = pytest.mark.full

# A connection that the gateway is still waiting for after two seconds ends it.
_IMPATIENT_CONNECTIONS = """
import asyncio, os, uvloop
def impatient(name):
    connect = getattr(uvloop.Loop, name)
    async def timed(*arguments, **options):
        watch = asyncio.get_running_loop().call_later(2, os._exit, 99)
        try:
            return await connect(*arguments, **options)
        finally:
            watch.cancel()
    setattr(uvloop.Loop, name, timed)
impatient("create_connection")
impatient("sock_connect")
"""


@pytest.fixture
def lab(testbed):
    with testbed("9222", "llama-server").patched() as lab:
        yield lab


def test_no_start_waits_for_a_port_that_does_not_answer(lab, tmp_path):
    variables = like_a_mac.variables_for(tmp_path)
    with (tmp_path / "mac/sitecustomize.py").open("a") as file:
        file.write(_IMPATIENT_CONNECTIONS)
    with serve(lab, variables=variables) as server:
        os.kill(server_pid(server), signal.SIGKILL)
        eventually(lambda: server.process.poll() or restarts(server))
        assert server.complete("Hi", max_tokens=1).ok


def endless_reply(pool, server):
    return pool.submit(server.complete, "Hi", max_tokens=30_000, ignore_eos=True, **GREEDY_WORDS)


def is_computing(server):
    return server.get("/health").status == 200 and any(
        slot["is_processing"] for slot in server.get("/slots").events[0]
    )


def kill(server):
    before = restarts(server)
    os.kill(server_pid(server), signal.SIGKILL)
    eventually(lambda: restarts(server) > before)


def test_a_request_that_is_killed_for_memory_costs_four_loads(lab, tmp_path):
    """The stand-in for the kernel kills the server whenever it computes this request."""
    options = {"context": 2**15, "variables": like_a_mac.variables_for(tmp_path)}
    with ThreadPoolExecutor() as pool, serve(lab, **options) as server:
        reply = endless_reply(pool, server)
        while not reply.done():
            if is_computing(server):
                kill(server)
            time.sleep(0.02)
        error = reply.result().error
        assert (error["code"], "memory" in error["message"]) == ("request_kills_server", True)
        assert endless_reply(pool, server).result().status == 400
        assert (server.complete("Hi", max_tokens=1).ok, restarts(server)) == (True, 4)


def test_kills_that_come_anyway_blame_nobody(lab, tmp_path):
    """Each server is killed soon after its start, with or without work."""
    options = {"context": 2**15, "variables": like_a_mac.variables_for(tmp_path)}
    with ThreadPoolExecutor() as pool, serve(lab, **options) as server:
        reply = endless_reply(pool, server)
        for _ in range(7):
            eventually(lambda: server.get("/health").status == 200)
            time.sleep(0.2)
            kill(server)
        eventually(lambda: reply.done() or is_computing(server))
        assert not reply.done(), reply.result()


def test_a_check_that_takes_too_much_memory_fails_alone(tmp_path):
    program = """
import asyncio
from fixserve import ApiError
from fixserve_patches.shared.grammar import validation
validation.MEMORY_BYTES, validation.CPU_SECONDS = 100 * 2**20, 60
for text in ("[" + "{}," * 5_000_000 + "{}]", "[1]"):
    try:
        print(asyncio.run(validation.check_all({"type": "array"}, text)).problem)
    except ApiError as error:
        print(error.status)
"""
    done = run(sys.executable, "-c", program, env=like_a_mac.variables_for(tmp_path))
    assert done.stdout.split() == ["400", "None"], done.stderr


def test_an_agent_gets_its_swept_settings_back(lab, tmp_path):
    agent = """\
        #!/bin/sh
        before=$(cat "$2")
        rm -r "$TMPDIR"
        for _ in $(seq 200); do [ -s "$2" ] || sleep 0.1; done
        [ "$(cat "$2")" = "$before" ]
    """
    write(tmp_path / "bin/claude", agent).chmod(0o755)
    path = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    with serve(lab) as server:
        variables = like_a_mac.variables_for(tmp_path) | path
        flags = ("--url", server.url, "--context", "65536")
        done = run(FIXSERVE, "connect", "claude", *flags, env=variables)
    assert (done.returncode, done.stderr) == (0, "")
