"""llama-server with its layers on an RPC worker, on loopback."""

import os
import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest
from support import eventually

from fixserve_compat.harness.live import free_port
from fixserve_compat.llama_server.serving import GREEDY_WORDS, serve
from fixserve_compat.llama_server.source import RPC_WORKER
from fixserve_compat.workloads.killing import restarts

pytestmark = pytest.mark.full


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
