from contextlib import ExitStack

import pytest


@pytest.fixture
def labs(testbed):
    """Gives a patched lab of a server's newest release, or else of `version`, or a bare one."""
    with ExitStack() as stack:

        def get(server, version=None, *, bare=False):
            bed = testbed(version, server)
            return stack.enter_context(bed.unpatched() if bare else bed.patched())

        yield get
