"""A script starts its background jobs with SIGINT ignored. Most servers take it all the same."""

import signal
import subprocess

import pytest
from support import FIXSERVE, started

from fixserve_compat.llama_cpp.serving import tiny_gguf
from fixserve_compat.mlx_lm.models import tiny_model

IN_THE_BACKGROUND = ("sh", "-c", 'trap "" INT; exec "$@"', "sh")


def ends_on_sigint(folder, command, seconds):
    with started(folder, *IN_THE_BACKGROUND, *command) as server:
        server.process.send_signal(signal.SIGINT)
        try:
            return server.process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            assert server.get("/health").status == 200
            return False


def test_sigint_ends_llama_server_in_the_background(testbed, tmp_path):
    binary = testbed("9222", "llama-server").environment.binary
    for program in ([binary], [FIXSERVE, "--binary", binary, "llama-server"]):
        assert ends_on_sigint(tmp_path, [*program, "-m", tiny_gguf("dense")], 60)


@pytest.mark.full
def test_mlx_lm_ignores_sigint_in_the_background(testbed, tmp_path):
    with testbed().unpatched() as lab:
        python, model = lab.environment.python, tiny_model(lab, "dense")
    for program in ([python, "-m", "mlx_lm", "server"], [FIXSERVE, "--python", python, "mlx-lm"]):
        assert not ends_on_sigint(tmp_path, [*program, "--model", model], 3)
