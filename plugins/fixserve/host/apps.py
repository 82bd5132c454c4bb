"""Enables fixserve in apps that bring their own Python, and tells when an update undid that."""

import os
from dataclasses import dataclass
from pathlib import Path

from fixserve.errors import FixserveError
from fixserve.fix import Server
from fixserve.host import permanent
from fixserve.host.interpreter import installed_versions
from fixserve.host.registry import Registry
from fixserve.host.selection import UNKNOWN_VERSION
from fixserve.host.settings import config_directory
from fixserve.records import logger


@dataclass(frozen=True)
class Install:
    """`state` is "enabled", "not enabled" or "undone"."""

    app: str
    python: str
    version: str
    state: str


def named(name: str, registry: Registry) -> Server:
    known = {server.name: server for server in registry.servers.values() if server.app_pythons}
    if name not in known:
        raise FixserveError(f"No app is called {name!r}. Choose from {', '.join(known)}.")
    return known[name]


def enable(app: Server, registry: Registry) -> list[tuple[str, Path]]:
    """Each of the app's Pythons, with the .pth file that now activates fixserve for it."""
    if not (installs := installs_of(app)):
        raise FixserveError(
            f"{app.name} is in none of its usual places. Install it and load an MLX model once, "
            "or name its Python: fixserve enable --python PATH"
        )
    enabled = [(each.python, permanent.enable(each.python, registry)) for each in installs]
    try:
        _mark(app).parent.mkdir(parents=True, exist_ok=True)
        _mark(app).touch()
    except OSError as error:
        logger.warning("fixserve: `list` will not notice an update: %s", error)
    return enabled


def disable(app: Server) -> bool:
    """Return whether there was anything to remove."""
    removed = [permanent.disable(install.python) for install in installs_of(app)]
    _mark(app).unlink(missing_ok=True)
    return any(removed)


def installs_of(app: Server) -> list[Install]:
    """An app may keep several versions of its engine. One whose Python does not run is left out."""
    pythons = app.app_pythons() if app.app_pythons else ()
    installs = []
    for python in (str(path) for path in pythons if os.access(path, os.X_OK)):
        try:
            version = installed_versions(python, [app])[app.name] or UNKNOWN_VERSION
            is_enabled = permanent.is_enabled(python)
        except FixserveError as error:
            logger.warning("fixserve: %s", error)
            continue
        state = "enabled" if is_enabled else "undone" if _mark(app).exists() else "not enabled"
        installs.append(Install(app.name, python, version, state))
    return installs


def _mark(app: Server) -> Path:
    """An empty file, kept where no update of the app reaches it."""
    return config_directory() / "enabled-apps" / app.name
