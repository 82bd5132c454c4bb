import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from fixserve.descriptors import allow_many_descriptors
from fixserve.host.registry import Registry
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.installs import environments
from fixserve_compat.installs.mlx_kernels import search_path
from fixserve_compat.matrix.plan import upstreams_of

sys.path.insert(0, str(Path(__file__).parent))
allow_many_descriptors()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking would start a server for each of hundreds of tries
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# `make test` runs on these. The first two are the newest, and the others need no compiler.
QUICK_RELEASES = {"0.32.2", "0.8.6", "0.3.16", "9222"}
NEWEST_IS_COMPILED = {"llama-cpp", "llama-server"}
_running = []


def pytest_itemcollected(item):
    """Marks a test by its length, its fixtures, and the releases that its parameters name."""
    from tiers import FULL, SLOW

    for tier, parts in (("full", FULL), ("slow", SLOW)):
        if any(part in item.name for part in parts):
            item.add_marker(tier)
    if "testbed" in item.fixturenames:
        item.add_marker("server")
        named = item.name.partition("[")[2]
        releases = set(re.findall(r"\b(?:0\.\d+\.\d+|1!1\.0\.0|8646|9222)\b", named))
        is_compiled = not releases and any(server in named for server in NEWEST_IS_COMPILED)
        if is_compiled or releases - QUICK_RELEASES:
            item.add_marker("full")


def pytest_runtest_setup(item):
    _running[:] = [item]


@pytest.fixture(autouse=True)
def no_settings_of_the_developer(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("FIXSERVE_") and name != "FIXSERVE_CACHE_DIR":
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("FIXSERVE_DISK_CACHE_BYTES", "0")  # a lab's servers each have a folder
    monkeypatch.setenv("PATH", search_path())


@pytest.fixture(scope="session")
def registry():
    return Registry.installed()


@pytest.fixture(scope="session")
def testbed(registry):
    """Gives the testbed of a real upstream release, and installs it if need be."""
    made = {}
    with ExitStack() as stack:

        def get(version=None, server="mlx-lm"):
            known = {u.version: u for u in upstreams_of(registry) if u.server == server}
            upstream = known[version or list(known)[-1]]
            if server in NEWEST_IS_COMPILED and upstream.version not in QUICK_RELEASES:
                marks = {mark.name for mark in _running[0].iter_markers()}
                assert marks & {"full", "slow"}, "This test may compile llama.cpp. Mark it `full`."
            if upstream not in made:
                environment = environments.build(registry.servers[server], upstream)
                made[upstream] = stack.enter_context(Testbed(environment, registry))
            return made[upstream]

        yield get


@pytest.fixture
def labs(testbed):
    """Gives a patched lab of a server's newest release, or else of `version`, or a bare one."""
    with ExitStack() as stack:

        def get(server, version=None, *, bare=False):
            bed = testbed(version, server)
            return stack.enter_context(bed.unpatched() if bare else bed.patched())

        yield get
