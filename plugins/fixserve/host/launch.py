"""Builds the environment in which any Python program activates fixserve."""

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from fixserve.fix import Server
from fixserve.host.registry import Registry, entry_points
from fixserve.host.settings import Settings

BOOT_DIRECTORY = str(Path(__file__).parents[1] / "boot")


def launch_arguments(server: Server) -> list[str]:
    """What follows `python` in the command that starts a server."""
    if server.launch[0] != "-m":
        return list(server.launch)
    return [os.path.join(BOOT_DIRECTORY, "run_module.py"), *server.launch[1:]]


def watched_packages(registry: Registry) -> list[str]:
    return sorted({server.package for server in registry.servers.values() if server.package})


def lent_paths() -> list[str]:
    """Where another Python can find fixserve, its plugins, their metadata and dependencies."""
    names = {"fixserve", *(point.module.partition(".")[0] for point in entry_points())}
    homes = []
    for name in sorted(names):
        # An editable install may keep its package outside sys.path.
        if (spec := find_spec(name)) and spec.origin:
            homes.append(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])
    installs = [Path(path) for path in sys.path if path and any(Path(path).glob("*.dist-info"))]
    return list(dict.fromkeys(os.path.abspath(path) for path in (*homes, *installs)))


def activating_environment(
    registry: Registry, settings: Settings, environ: Mapping[str, str] = os.environ
) -> dict[str, str]:
    inherited = environ.get("PYTHONPATH", "").split(os.pathsep) if environ.get("PYTHONPATH") else []
    return {
        **environ,
        **settings.as_variables(),
        "PYTHONPATH": os.pathsep.join([BOOT_DIRECTORY, *inherited]),
        "_FIXSERVE_WATCH": ",".join(watched_packages(registry)),
        "_FIXSERVE_LEND": os.pathsep.join(lent_paths()),
    }
