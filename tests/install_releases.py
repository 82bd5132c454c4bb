"""Installs upstream releases ahead of the tests: `python tests/install_releases.py VERSION...`.

The tests install what they need by themselves. This lets a compile start before a test needs it.
"""

import sys

from fixserve.host.registry import Registry
from fixserve_compat.matrix.plan import make_plan

if __name__ == "__main__":
    for column in make_plan(Registry.installed(), versions=sys.argv[1:]).columns:
        column.build()
