"""A simulation of macOS around the real servers: see `like_a_mac`. The tests sweep its TMPDIR."""

import os
import shutil
import signal
import stat
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import like_a_mac
import pytest
from support import eventually

from fixserve_compat.bench.stalling import begin
from fixserve_compat.storage.serving import files_in, folder_of, model_of, serve
from fixserve_compat.workloads.chats import history
from fixserve_compat.workloads.killing import restarts, server_pid

pytestmark = pytest.mark.full

SERVERS = {"mlx-lm": "0.32.2", "mlx-vlm": "0.8.6", "llama-cpp": "0.3.16", "llama-server": "9222"}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def mac():
    """A folder whose path is short, as the gateway would pass over a long TMPDIR."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def on_a_mac(testbed, name, mac):
    with testbed(SERVERS[name], name).patched() as lab:
        model = model_of(lab, "gemma" if name == "mlx-vlm" else "dense")
        variables = like_a_mac.variables_for(mac) | {"FIXSERVE_DISK_CACHE_BYTES": "2GB"}
        with serve(lab, model, gateway=True, variables=variables) as served:
            yield served


def sweep_as_macos_does(folder):
    """Removes the regular files and the empty folders."""
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_file():
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def assert_all_works(served):
    server, model = served.server, {"model": served.model} if served.model else {}
    message = server.post("/v1/messages", {"messages": HI, "max_tokens": 2, **model})
    response = server.post("/v1/responses", {"input": "Hi", "max_output_tokens": 16, **model})
    assert (message.status, response.status) == (200, 200)
    assert len(served.ask(HI, n=2, max_tokens=2).choices) == 2
    status = server.get("/fixserve/status").events[0]
    assert "skipped" not in {fix["state"] for fix in status["servers"][0]["fixes"]}
    # A Python server tells this through a pipe in the folder.
    assert status["requests"]["recent"][0]["prompt_tokens"] > 0


@pytest.mark.parametrize(
    "name",
    [
        "mlx-lm",
        "llama-server",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("mlx-vlm", "llama-cpp")),
    ],
)
def test_a_server_and_its_restarts_outlive_their_temporary_files(testbed, name, mac):
    with on_a_mac(testbed, name, mac) as served:
        server = served.server
        (private,) = (mac / "T").glob("fixserve-*")
        sweep_as_macos_does(mac / "T")
        assert_all_works(served)
        assert restarts(server) == 0

        shutil.rmtree(mac / "T")  # with the socket, which only a new process can make again
        assert_all_works(served)
        assert restarts(server) == 1
        assert stat.S_IMODE(private.stat().st_mode) == 0o700
    eventually(lambda: not private.exists())


def test_llama_server_saves_and_restores_slots_after_a_sweep(testbed, mac):
    with on_a_mac(testbed, "llama-server", mac) as served:
        sweep_as_macos_does(mac / "T")
        cold = served.turn(chat := history(6))
        saved = folder_of(served.lab)
        eventually(lambda: any("unfinished" not in name for name in files_in(saved)))
        sweep_as_macos_does(mac / "T")
        os.kill(server_pid(served.server), signal.SIGKILL)
        eventually(lambda: restarts(served.server) == 1)
        warm = served.turn(chat)
        assert (warm.reply.text, warm.computed < cold.computed / 2) == (cold.reply.text, True)


def test_a_stream_is_finished_before_a_lost_socket_is_replaced(testbed, mac):
    with on_a_mac(testbed, "llama-server", mac) as served:
        body = served.body(HI, stream=True, max_tokens=400, ignore_eos=True, logprobs=False)

        def remove_socket():
            for path in (mac / "T").glob("*/*.sock"):
                if restarts(served.server) == 0:
                    path.unlink()

        assert served.server.post("/v1/chat/completions", body, remove_socket).ok
        assert (served.ask(HI).ok, restarts(served.server)) == (True, 1)
        assert "resum" not in served.server.process.log()


def test_the_gateway_takes_more_than_256_connections(testbed, mac):
    with on_a_mac(testbed, "llama-server", mac) as served, ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(begin(served.server, {}, missing=9))
        assert (served.ask(HI).ok, restarts(served.server)) == (True, 0)
