"""Where llama-server's batch is not raised for a long text."""

import pytest
from support import FIXSERVE, started, write

from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.llama_server.serving import USUAL_FLAGS, route, serve
from fixserve_compat.workloads.embeddings import LONG_TEXT, embed
from fixserve_compat.workloads.killing import restarts


@pytest.mark.parametrize("flags", [("-ub", 256), ("--batch-size", 768)])
def test_a_users_own_batch_size_stays(testbed, flags):
    with (
        testbed("9222", "llama-server").patched() as lab,
        serve(lab, "--embeddings", *flags, kind="encoder") as server,
    ):
        reply = embed(server, LONG_TEXT)
        assert restarts(server) == 0
    assert reply.status == 400
    assert "--ubatch-size 902" in reply.error["message"]


def test_a_router_is_not_restarted_for_one_of_its_models(testbed):
    with (
        testbed("9222", "llama-server").patched() as lab,
        route(lab, "--embeddings", kinds=["encoder"], images=False) as server,
    ):
        reply = embed(server, LONG_TEXT, model="encoder")
        assert restarts(server) == 0
    assert reply.status == 400
    assert "--ubatch-size 902" in reply.error["message"]


def test_the_server_comes_back_after_an_injected_failure_to_start_with_the_larger_batch(
    testbed, tmp_path
):
    binary = testbed("9222", "llama-server").environment.binary
    script = f'#!/bin/sh\ncase "$*" in *"-ub "*) exit 1;; esac\nexec {binary} "$@"\n'
    program = write(tmp_path / "llama-server", script)
    program.chmod(0o755)
    flags = ("-m", tiny_gguf("encoder"), "--embeddings", *USUAL_FLAGS)
    with started(tmp_path, FIXSERVE, "--binary", program, "llama-server", *flags) as server:
        first = embed(server, LONG_TEXT)
        assert first.status == 400
        assert "did not start" in first.error["message"]
        assert embed(server, "A short text").status == 200

        so_far = restarts(server)
        assert embed(server, f"{LONG_TEXT} pear").status == 400
        assert restarts(server) == so_far
