"""What was written against the first release, or set up with it, works after an upgrade."""

import tarfile

import pytest
from support import ROOT, install_plugin, new_environment, run, site_packages, started

from fixserve_compat.installs.environments import uv
from fixserve_compat.mlx_lm.models import tiny_model

RELEASE = "c41950e"
LAYER_PLUGIN = """
    import json
    from typing import TYPE_CHECKING

    from fixserve import Fix, hookimpl
    from fixserve.gateway.backend import Layer
    from fixserve.gateway.exchange import Call, Head, Relay, Sink

    if TYPE_CHECKING:  # the plugin is imported inside the server too, which has no aiohttp
        from fixserve.gateway.link import Link

    class Stamped(Sink):
        async def whole(self, head: Head, data: bytes) -> None:
            reply = json.loads(data) | {"stamp": self.stamp}
            await self.onward.whole(head, json.dumps(reply).encode())

    class Stamp(Layer):
        def __init__(self, link: "Link", fix_id: str) -> None:
            super().__init__(link, fix_id)

        async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
            await self.link.keeper.ready()
            stamped = Stamped(sink)
            stamped.stamp = [call.errand.number, await self.link.ask(call, "/health")]
            await onward(call.with_field("max_tokens", 2), stamped)

    @hookimpl
    def fixserve_fixes():
        return [Fix(id="mlx-lm.stamp", symptom="None.", layers=["stamp_layer:Stamp"])]
"""


@pytest.mark.full
def test_plugins_and_an_enabled_environment_survive_an_upgrade(testbed, tmp_path):
    if run("git", "archive", "-o", tmp_path / "old.tar", RELEASE, cwd=ROOT).returncode:
        pytest.skip("This checkout has no history. Fetch it with `git fetch --unshallow`.")
    with tarfile.open(tmp_path / "old.tar") as archive:
        archive.extractall(old := tmp_path / "old", filter="data")
    with testbed().unpatched() as lab:
        model = ("--model", tiny_model(lab, "dense"))
    tool = new_environment(tmp_path / "tool")
    python = new_environment(tmp_path / "server", testbed().environment.python)
    uv("pip", "install", "--python", str(tool), str(old), str(old / "examples/fixserve-example"))
    install_plugin(site_packages(tool), "stamp_layer", LAYER_PLUGIN)
    command = tool.with_name("fixserve")
    run(command, "enable", "--python", python, check=True)

    def check():
        with started(tmp_path, python, "-m", "mlx_lm.server", *model) as enabled:
            assert enabled.post("/v1/completions?v=1", {"prompt": "Hi", "max_tokens": 1}).ok
            assert enabled.complete("Hi", logit_bias={"9999999": 5}).status == 400
        with started(tmp_path, command, "--python", python, "mlx-lm", *model) as launched:
            reply = launched.post("/v1/completions?v=1", {"prompt": "Hi"}).events[0]
            assert reply["stamp"] == [1, {"status": "ok"}]
            assert reply["usage"]["completion_tokens"] == 2

    check()
    uv("pip", "install", "--python", str(tool), "--reinstall-package", "fixserve", str(ROOT))
    assert (site_packages(tool) / "fixserve/host").is_dir()
    check()
