"""What was written against the first release, or set up with it, works after an upgrade."""

import pkgutil
import tarfile
from importlib import import_module

import pytest
from support import ROOT, install_plugin, new_environment, run, site_packages, started

import fixserve
from fixserve_compat.environments import uv
from fixserve_compat.mlx_lm.models import tiny_model

RELEASE = "c41950e"
# Those in its docs, and the types in the signatures of its Layer and Backend.
PATHS = """
    fixserve:ApiError fixserve:Fix fixserve:FixserveError fixserve:Request fixserve:RequestError
    fixserve:Seam fixserve:Server fixserve:ServerFacts fixserve:Wrap fixserve:activate
    fixserve:deactivate fixserve:hookimpl fixserve:record fixserve:status
    fixserve_compat:Case fixserve_compat:Check fixserve_compat:Evidence fixserve_compat:Lab
    fixserve_compat:Upstream fixserve_compat.mlx_lm.models:tiny_model
    fixserve_patches.mlx_lm:remember_tokens fixserve.gateway.supervision:Supervision
    fixserve.gateway.backend:Layer fixserve.gateway.backend:Backend fixserve.gateway.backend:Address
    fixserve.gateway.link:Link fixserve.gateway.delivery:Delivery fixserve.gateway.exchange:Call
    fixserve.gateway.exchange:Errand fixserve.gateway.exchange:Head fixserve.gateway.exchange:Sink
    fixserve.gateway.exchange:Headers fixserve.gateway.exchange:Relay fixserve.gateway.keeper:Keeper
    fixserve.gateway.exchange:InterruptedCallError fixserve.gateway.sse:parse fixserve.fix:Wrap
    fixserve.request_hooks:ServerFacts fixserve.request_hooks:Request fixserve.errors:ApiError
    fixserve.settings:Settings fixserve.registry:Registry fixserve.activation:request_hooks
"""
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


@pytest.mark.parametrize("path", PATHS.split())
def test_a_released_import_path_works(path):
    assert pkgutil.resolve_name(path) is not None


def test_an_old_path_leads_to_the_same_objects():
    assert import_module("fixserve.activation") is import_module("fixserve.host.activation")
    old, new = (
        import_module("fixserve.gateway.link"),
        import_module("fixserve.gateway.child_client"),
    )
    assert old.Link is new.ChildClient
    import_module("fixserve.status.metrics")
    assert fixserve.status()["fixserve"] == fixserve.__version__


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
