import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from fixserve_compat.agents.scripted import serve


@pytest.fixture(scope="module")
def running(testbed):
    """Return a function that gives a patched server, which the tests of a file share."""
    servers = {}
    with ExitStack() as stack:

        def get(name, model, *flags):
            server, _, version = name.partition("@")
            key = (name, model, flags)
            if key not in servers:
                lab = stack.enter_context(testbed(version, server).patched())
                servers[key] = stack.enter_context(serve(lab, model, *flags))
            return servers[key]

        yield get


@pytest.fixture
def folder():
    """Yield a folder whose path is short enough for a Unix socket."""
    with tempfile.TemporaryDirectory(prefix="fixserve-") as name:
        yield Path(name).resolve()
