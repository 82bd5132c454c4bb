"""The servers' own engines for several machines, with all of them on loopback."""

import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from support import FIXSERVE, eventually, started, write

from fixserve_compat.killing import restarts
from fixserve_compat.live import free_port
from fixserve_compat.llama_server.serving import GREEDY_WORDS, serve
from fixserve_compat.llama_server.source import RPC_WORKER
from fixserve_compat.mlx_lm.inside import faults
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.workloads import ONLY_WORDS, words

CULPRIT = "A zebra"


@pytest.fixture
def two_ranks(testbed, tmp_path):
    with testbed().unpatched() as lab, ExitStack() as stack:
        python, model = lab.environment.python, tiny_model(lab, "dense")

        def start(fault, *launcher):
            script = f"""
                import runpy, mlx_lm.server
                runpy.run_path({faults.__file__!r})["inject"]({fault!r})
                mlx_lm.server.main()
            """
            ranks = (
                "--backend",
                "ring",
                "--hosts",
                "127.0.0.1",
                "-n",
                "2",
                "--starting-port",
                free_port(),
            )
            command = (Path(python).with_name("mlx.launch"), *ranks, "--", *launcher, python)
            server = stack.enter_context(
                started(tmp_path, *command, write(tmp_path / "rank.py", script), "--model", model)
            )
            family = psutil.Process(server.process.pid).children(recursive=True)
            stack.callback(lambda: [kill(member) for member in family])
            server.timeout = 40
            return server

        def kill(member):
            with suppress(psutil.NoSuchProcess):
                member.kill()

        yield start


@pytest.mark.parametrize("fault", ["exception", "nan"])
def test_both_ranks_go_on_after_an_injected_failure(two_ranks, tmp_path, fault):
    server = two_ranks(fault, FIXSERVE, "run", "--")
    neighbour = {"prompt": words(5), "max_tokens": 40, "stream": True, **ONLY_WORDS}
    right = server.post("/v1/completions", neighbour)
    assert server.complete("Hi", logit_bias={"9999999": 5}).status == 400
    assert server.complete("").status == 400

    def leave():
        raise OSError

    server.post("/v1/completions", neighbour | {"seed": 1, "max_tokens": 30_000}, leave)
    (tmp_path / faults.ARMED).touch()
    with ThreadPoolExecutor() as pool:
        begun = threading.Event()
        stream = pool.submit(server.post, "/v1/completions", neighbour, begun.set)
        begun.wait(40)
        for path in ({}, {"seed": 1}):
            assert server.complete(CULPRIT, max_tokens=4, **path).status == 500
        assert (stream.result().ok, stream.result().text) == (True, right.text)
    assert server.post("/v1/completions", neighbour).text == right.text


def test_without_fixserve_that_failure_ends_the_ranks(two_ranks, tmp_path):
    server = two_ranks("exception")
    assert server.complete("Hi", max_tokens=2).ok
    (tmp_path / faults.ARMED).touch()
    server.timeout = 5
    server.complete(CULPRIT, max_tokens=4)
    assert not server.complete("Hi", max_tokens=2).ok


@pytest.mark.parametrize("patched", [False, True])
def test_a_stream_outlasts_the_restart_of_an_rpc_worker(testbed, patched):
    bed, port, workers = testbed(None, "llama-server"), free_port(), []

    def start_worker():
        command = [Path(bed.environment.binary).with_name(RPC_WORKER), "-t", "1", "-p", str(port)]
        workers.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def restart_once():
        if len(workers) == 1 and workers[0].poll() is None:
            os.kill(workers[0].pid, signal.SIGKILL)
            workers[0].wait()
            threading.Timer(1.5, start_worker).start()

    start_worker()
    try:
        eventually(listens)
        with (
            bed.patched() if patched else bed.unpatched() as lab,
            serve(lab, "--rpc", f"127.0.0.1:{port}", "-ngl", 99) as server,
        ):
            body = {"prompt": "Hi", "max_tokens": 300, "stream": True, **GREEDY_WORDS}
            right = server.post("/v1/completions", body)
            reply = server.post("/v1/completions", body, restart_once)
            assert (reply.ok and reply.text == right.text) == patched
            assert (restarts(server) > 0) == patched
    finally:
        eventually(lambda: len(workers) > 1 or workers[0].poll() is None)
        for worker in workers:
            worker.kill()
            worker.wait()
