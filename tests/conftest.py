"""Fixtures for all tests, and how the tests are spread over workers and shards."""

import os
import shutil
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
from fixserve_compat.installs.store import bytecode_directory, bytecode_variables
from fixserve_compat.matrix.plan import upstreams_of

sys.path.insert(0, str(Path(__file__).parent))

from tiers import COMPILED_SERVERS, QUICK_RELEASES

pytest.register_assert_rewrite("field_checks", "field_table")
allow_many_descriptors()

# The tests start thousands of Python processes, which share one cache of bytecode.
BYTECODE = bytecode_directory()
os.environ.update(bytecode_variables())
sys.pycache_prefix = str(BYTECODE)
sys.dont_write_bytecode = False

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking would start a server for each of hundreds of tries
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

RUNNING_TEST = pytest.StashKey[pytest.Item]()


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", help="I/N runs the Ith of N parts of the tests.")


def pytest_itemcollected(item):
    if "testbed" in item.fixturenames:
        item.add_marker("server")


@pytest.hookimpl(trylast=True)  # after `-m` has chosen the tests
def pytest_collection_modifyitems(config, items):
    batches = _batches_of(items)
    for name, batch in batches.items():
        if len(batch) > 1:
            for item in batch:
                item.add_marker(pytest.mark.xdist_group(Path(name).stem))

    number, count = map(int, config.getoption("shard").split("/"))
    if not 1 <= number <= count:
        raise pytest.UsageError(f"There is no shard {number} of {count}.")
    in_order = sorted(batches.values(), key=_stage_of)
    items[:] = [item for batch in in_order[number - 1 :: count] for item in batch]


def _batches_of(items):
    """Group the tests that must stay on one worker, so that a module's fixtures start once."""
    batches = {}
    for item in items:
        fixtures = item._fixtureinfo.name2fixturedefs.values()
        is_shared = any(definitions[-1].scope == "module" for definitions in fixtures)
        batches.setdefault(str(item.path) if is_shared else item.nodeid, []).append(item)
    return batches


def _stage_of(batch):
    """Return when a batch runs, from 0 to 3.

    Quick tests come first, as they never wait for llama.cpp, which is compiled beside them.
    Batches that share a fixture are the longest, so they start next. Quick tests that need no
    server come last, so that all workers end together.
    """
    marks = {mark.name for item in batch for mark in item.iter_markers()}
    if marks & {"full", "slow"}:
        return 1 if len(batch) > 1 else 2
    return 0 if "server" in marks else 3


def pytest_runtest_setup(item):
    item.config.stash[RUNNING_TEST] = item


@pytest.fixture(scope="session", autouse=True)
def no_bytecode_of_temporary_files(tmp_path_factory):
    yield
    temporary = tmp_path_factory.getbasetemp()
    shutil.rmtree(BYTECODE / temporary.relative_to(temporary.anchor), ignore_errors=True)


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
def testbed(registry, pytestconfig):
    """Return a function that gives the testbed of a real release, and installs it if need be."""
    made = {}
    with ExitStack() as stack:

        def get(version=None, server="mlx-lm"):
            known = {u.version: u for u in upstreams_of(registry) if u.server == server}
            upstream = known[version or list(known)[-1]]
            if server in COMPILED_SERVERS and upstream.version not in QUICK_RELEASES:
                marks = {mark.name for mark in pytestconfig.stash[RUNNING_TEST].iter_markers()}
                assert marks & {"full", "slow"}, "This test may compile llama.cpp. Mark it `full`."
            if upstream not in made:
                environment = environments.build(registry.servers[server], upstream)
                made[upstream] = stack.enter_context(Testbed(environment, registry))
            return made[upstream]

        yield get


@pytest.fixture
def labs(testbed):
    """Return a function that gives a lab, by default a patched one of the newest release."""
    with ExitStack() as stack:

        def get(server, version=None, *, bare=False):
            bed = testbed(version, server)
            return stack.enter_context(bed.unpatched() if bare else bed.patched())

        yield get
