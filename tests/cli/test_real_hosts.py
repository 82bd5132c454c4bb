"""Servers from PyPI that are built on mlx-lm, under `fixserve run`."""

from pathlib import Path

import pytest
from support import FIXSERVE, started
from tiers import tiered

from fixserve_compat.installs import environments
from fixserve_compat.installs.store import cached
from fixserve_compat.mlx_lm.models import tiny_model
from fixserve_compat.mlx_lm.serving import serve

pytestmark = pytest.mark.full

# Each with its flags, and a log line from a patch that it makes to mlx-lm itself.
HOSTS = {
    "vllm-mlx==0.6.0": (
        ["--continuous-batching", "--chunked-prefill-tokens", "32"],
        "Chunked prefill enabled",
    ),
    "rapid-mlx==0.16.10": ([], "[singleton-fastpath] installed"),
}
QUIET = {"DO_NOT_TRACK": "1", "RAPID_MLX_TELEMETRY": "0", "RAPID_MLX_DISABLE_VERSION_CHECK": "1"}
MESSAGES = [{"role": "user", "content": "apple banana cherry date fig grape " * 6}]
# A penalty below 1 favours earlier tokens, so the reply shows which of them it saw.
SETTINGS = [{}, {}, {"repetition_penalty": 0.3}, {"repetition_penalty": 0.3}, {"stream": True}]


def texts(server, model):
    body = {"model": model, "max_tokens": 8, "temperature": 0}
    replies = (server.chat(MESSAGES, **body, **extra) for extra in SETTINGS)
    # The hosts drop special tokens from the text.
    return [reply.text.replace("<|im_start|>", "").strip() for reply in replies]


def install(requirement):
    """Text generation needs none of these, and they weigh gigabytes."""
    unused = "torch\ntorchvision\ngradio\nmflux\nmlx-audio\nmlx-video-with-audio\n"
    excludes = (
        cached("unused", unused, lambda folder: (folder / "list").write_text(unused)) / "list"
    )
    pins = (requirement, "mlx-lm==0.31.3", "mlx[cpu]==0.32.5", "--excludes", str(excludes))
    name = requirement.partition("=")[0]
    return Path(environments.install(name, pip=pins)).with_name(name)


@pytest.mark.parametrize("requirement", tiered(HOSTS, slow=["vllm-mlx==0.6.0"]))
def test_a_host_gives_the_right_replies_only_under_fixserve(testbed, tmp_path, requirement):
    with testbed("0.31.3").patched() as lab, serve(lab) as server:
        model, right = tiny_model(lab, "dense"), texts(server, "default_model")
    assert all(right)
    flags, own_patch = HOSTS[requirement]
    command = (install(requirement), "serve", model, "--host", "127.0.0.1", *flags)
    options = {"env": QUIET | {"HOME": str(tmp_path)}, "ready": "/v1/models"}
    with started(tmp_path, *command, **options) as host:
        assert texts(host, model) != right
    with started(tmp_path, FIXSERVE, "--strict", "run", "--", *command, **options) as host:
        assert texts(host, model) == right
        log = " ".join(host.process.log().split())
    assert "fixes on" in log
    assert own_patch in log
