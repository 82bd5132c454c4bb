"""Builds the environment in which any Python program activates fixserve."""

import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from fixserve.fix import Server
from fixserve.host.registry import Registry, entry_points
from fixserve.host.settings import Settings, cache_directory

BOOT_DIRECTORY = str(Path(__file__).parents[1] / "boot")
_DEFAULT_DISK_CACHE_BYTES = 10 * 10**9


def for_a_launch(settings: Settings) -> Settings:
    """Add the launch commands' default: a disk cache in at most a quarter of the free space."""
    if settings.disk_cache_bytes is not None:
        return settings
    folder = cache_directory()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    budget = min(_DEFAULT_DISK_CACHE_BYTES, shutil.disk_usage(nearest).free // 4)
    return replace(settings, disk_cache_bytes=budget)


def launch_arguments(server: Server) -> list[str]:
    """Return what follows `python` in the command that starts a server."""
    if server.launch[0] != "-m":
        return list(server.launch)
    return [os.path.join(BOOT_DIRECTORY, "run_module.py"), *server.launch[1:]]


def watched_packages(registry: Registry) -> list[str]:
    return sorted({server.package for server in registry.servers.values() if server.package})


def lent_paths() -> list[str]:
    """Return where another Python finds fixserve, its plugins, their metadata and dependencies."""
    names = {"fixserve", *(point.module.partition(".")[0] for point in entry_points())}
    homes = []
    for name in sorted(names):
        # An editable install may keep its package outside sys.path.
        spec = find_spec(name)
        if spec and spec.origin:
            folder = Path(spec.origin).parent
            is_package = bool(spec.submodule_search_locations)
            homes.append(folder.parent if is_package else folder)
    installs = [Path(path) for path in sys.path if path and any(Path(path).glob("*.dist-info"))]
    return list(dict.fromkeys(os.path.abspath(path) for path in (*homes, *installs)))


def activating_environment(
    registry: Registry, settings: Settings, environ: Mapping[str, str] = os.environ
) -> dict[str, str]:
    python_path = environ.get("PYTHONPATH")
    inherited = python_path.split(os.pathsep) if python_path else []
    return {
        **environ,
        **settings.as_variables(),
        "PYTHONPATH": os.pathsep.join([BOOT_DIRECTORY, *inherited]),
        "_FIXSERVE_WATCH": ",".join(watched_packages(registry)),
        "_FIXSERVE_LEND": os.pathsep.join(lent_paths()),
    }
