import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from fixserve.host.registry import Registry
from fixserve_compat import environments
from fixserve_compat.plan import upstreams_of
from fixserve_compat.testbed import Testbed

sys.path.insert(0, str(Path(__file__).parent))

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking would start a server for each of hundreds of tries
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_settings_of_the_developer(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("FIXSERVE_") and name != "FIXSERVE_CACHE_DIR":
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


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
            if upstream not in made:
                environment = environments.build(registry.servers[server], upstream)
                made[upstream] = stack.enter_context(Testbed(environment, registry))
            return made[upstream]

        yield get
