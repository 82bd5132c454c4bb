"""Enables fixserve in apps that bring their own Python, and notices when an update undid that."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fixserve.errors import FixserveError
from fixserve.fix import Server
from fixserve.host import permanent
from fixserve.host.interpreter import installed_versions
from fixserve.host.registry import Registry
from fixserve.host.selection import UNKNOWN_VERSION
from fixserve.host.settings import config_directory
from fixserve.records import logger

InstallState = Literal["enabled", "not enabled", "undone"]


@dataclass(frozen=True)
class Install:
    """One of an app's Pythons. Its state is "undone" if an update has removed fixserve's files."""

    app: str
    python: str
    version: str
    state: InstallState


def named(name: str, registry: Registry) -> Server:
    """Return the app of this name, or raise FixserveError."""
    known = {server.name: server for server in registry.servers.values() if server.app_pythons}
    if name not in known:
        raise FixserveError(f"No app is called {name!r}. Choose from {', '.join(known)}.")
    return known[name]


def enable(app: Server, registry: Registry) -> list[tuple[str, Path]]:
    """Enable each of the app's Pythons. Return each with the .pth file that activates fixserve."""
    installs = installs_of(app)
    if not installs:
        raise FixserveError(
            f"{app.name} is in none of its usual places. Install it and load an MLX model once, "
            "or name its Python: fixserve enable --python PATH"
        )
    enabled = [(each.python, permanent.enable(each.python, registry)) for each in installs]
    try:
        _marker_file(app).parent.mkdir(parents=True, exist_ok=True)
        _marker_file(app).touch()
    except OSError as error:
        logger.warning("fixserve: `list` will not notice an update: %s", error)
    return enabled


def disable(app: Server) -> bool:
    """Disable each of the app's Pythons, and return whether there was anything to remove."""
    removed = [permanent.disable(install.python) for install in installs_of(app)]
    _marker_file(app).unlink(missing_ok=True)
    return any(removed)


def installs_of(app: Server) -> list[Install]:
    """Return the app's Pythons that run. An app may keep several versions of its engine."""
    paths = app.app_pythons() if app.app_pythons else ()
    installs = []
    for path in paths:
        if not os.access(path, os.X_OK):
            continue
        python = str(path)
        try:
            version = installed_versions(python, [app])[app.name] or UNKNOWN_VERSION
            state = _state_of(app, python)
        except FixserveError as error:
            logger.warning("fixserve: %s", error)
            continue
        installs.append(Install(app.name, python, version, state))
    return installs


def _state_of(app: Server, python: str) -> InstallState:
    if permanent.is_enabled(python):
        return "enabled"
    return "undone" if _marker_file(app).exists() else "not enabled"


def _marker_file(app: Server) -> Path:
    """Return the empty file that says that an app was enabled. No update of the app reaches it."""
    return config_directory() / "enabled-apps" / app.name
