import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from fixserve_compat.agents.scripted import serve


@pytest.fixture(scope="module")
def running(testbed):
    """Gives a server's newest release under fixserve. The tests of a file share it."""
    servers = {}
    with ExitStack() as stack:

        def get(name, model, *flags):
            server, _, version = name.partition("@")
            if (key := (name, model, flags)) not in servers:
                lab = stack.enter_context(testbed(version, server).patched())
                servers[key] = stack.enter_context(serve(lab, model, *flags))
            return servers[key]

        yield get


@pytest.fixture
def folder():
    """Its path is short enough for a Unix socket."""
    with tempfile.TemporaryDirectory(prefix="fixserve-") as name:
        yield Path(name).resolve()
