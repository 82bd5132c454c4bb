"""Turns the fixes on and off in this process."""

import os
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from fixserve.boot._fixserve_boot import ImportWatcher
from fixserve.boot.main_module import redirect_main
from fixserve.call_format import CallFormat
from fixserve.errors import FixserveError
from fixserve.host.folder_settings import check_folder_file
from fixserve.host.imports import after_import, is_being_imported
from fixserve.host.patching import just_imported
from fixserve.host.registry import Registry
from fixserve.host.selection import Decision, check_patterns, remarks
from fixserve.host.settings import Settings, load_settings
from fixserve.host.target import Target
from fixserve.journal.snapshot import snapshot
from fixserve.private_socket import private_folder
from fixserve.records import logger
from fixserve.serving.pipeline import Hooks, Pipeline
from fixserve.version import __version__

_KEY_UNUSED = (
    "fixserve: api_key does not guard this program, which has no gateway. "
    "For that, start the server with `fixserve SERVER ...`."
)


@dataclass
class _Activation:
    """The fixes that are on in this process, and the servers that it still waits for."""

    registry: Registry
    settings: Settings
    announce: bool
    watcher: ImportWatcher | None = None
    targets: dict[str, Target] = field(default_factory=dict)

    def patch(self, imported: str) -> None:
        """Apply the fixes that were waiting for the import of this module."""
        for server in self.registry.servers.values():
            if imported == server.package and server.name not in self.targets:
                fixes = self.registry.fixes_of(server.name)
                self.targets[server.name] = Target(server, fixes, self.settings)
            elif imported != server.serving_module:
                continue
            target = self.targets[server.name]
            decisions = target.apply(imported)
            for module in target.modules:
                redirect_main(sys.modules[module])
            self._report(target, decisions, is_first=imported == server.package)

    def _report(self, target: Target, decisions: list[Decision], *, is_first: bool) -> None:
        skipped = [decision for decision in decisions if decision.state == "skipped"]
        if self.announce:
            if private_folder() is None:  # a gateway prints the heading for its child
                _print_lines([_heading(target, is_first=is_first)])
            _print_lines(remarks(decisions))
        else:
            for decision in skipped:
                logger.warning("fixserve: %s skipped: %s", decision.fix.id, decision.reason)
        if skipped and self.settings.strict:
            ids = ", ".join(decision.fix.id for decision in skipped)
            raise FixserveError(f"Strict mode: {ids} did not apply. Disable those, or drop strict.")


def _heading(target: Target, *, is_first: bool) -> str:
    """Return the line that says how many fixes are on.

    A package whose web server is imported later than its library gets a line for each.
    """
    count = sum(1 for decision in target.decisions if decision.active)
    heading = f"fixserve {__version__}: {target.server.name} {target.version}, {count} fixes on"
    if not is_first:
        heading += " with its server's"
    awaits_web_server = is_first and target.server.serving_module
    if target.server.wraps and not awaits_web_server:
        heading += "; its server shows them at /fixserve/"
    return heading


def _print_lines(lines: Iterable[str]) -> None:
    sys.stderr.writelines(f"{line}\n" for line in lines)


class _Process:
    """Holds the activation of this process, if it has one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.activation: _Activation | None = None


_process = _Process()


def activate(
    *,
    only: Sequence[str] = (),
    disable: Sequence[str] = (),
    strict: bool | None = None,
    penalty_window: int | None = None,
    checkpoint_bytes: int | str | None = None,
    config: str | os.PathLike[str] | None = None,
    alias: Sequence[str] = (),
    disk_cache_bytes: int | str | None = None,
    memory_bytes: int | str | None = None,
) -> None:
    """Fix the servers that are imported, and the others when they are imported.

    The arguments override variables and files, as flags do. Once fixserve is active, a further
    call changes nothing.
    """
    flags = {
        "only": only,
        "disable": disable,
        "strict": strict,
        "penalty_window": penalty_window,
        "checkpoint_bytes": checkpoint_bytes,
        "alias": alias,
        "disk_cache_bytes": disk_cache_bytes,
        "memory_bytes": memory_bytes,
    }
    start(Registry.installed(), load_settings(flags, config))


def start(
    registry: Registry, settings: Settings, *, announce: bool = False, on_import: bool = False
) -> None:
    """Activate the fixes of a registry. `on_import` says that a server's import has just ended."""
    with _process.lock:
        if _process.activation is not None:
            return
        check_setup(registry, settings)
        _print_lines(settings.files_notice())
        for problem in registry.problems:
            logger.warning("fixserve: %s", problem)
        if settings.api_key:  # a gateway keeps its key from its child
            logger.warning(_KEY_UNUSED)
        activation = _Activation(registry, settings, announce)
        _process.activation = activation

        servers = registry.servers.values()
        packages = {server.package for server in servers if server.package}
        packages.update(server.serving_module for server in servers if server.serving_module)
        activation.watcher = ImportWatcher(packages - sys.modules.keys(), activation.patch)
        apps = {server.package for server in servers if server.app_pythons}
        for package in sorted(packages & sys.modules.keys()):
            if package in apps and is_being_imported(package):
                # The app's import of a server's library is what has loaded fixserve.
                after_import(package, partial(_patch_app, activation, package))
                continue
            with just_imported(package) if on_import else nullcontext():
                activation.patch(package)


def _patch_app(activation: _Activation, package: str) -> None:
    if activation is _process.activation:
        activation.patch(package)


def check_setup(registry: Registry, settings: Settings) -> None:
    """Refuse an unknown fix id, a folder's harmful key, and in strict mode a broken plugin."""
    if registry.problems and settings.strict:
        raise FixserveError(f"Strict mode: {registry.problems[0]}. Remove it, or drop strict.")
    check_patterns((*settings.only, *settings.disable), registry.fixes.values())
    check_folder_file(settings, list(registry.fixes.values()))


def deactivate() -> None:
    """Take every fix off again."""
    with _process.lock:
        activation = _process.activation
        if activation is None:
            return
        if activation.watcher is not None:
            activation.watcher.stop()
        for target in activation.targets.values():
            target.undo()
        _process.activation = None


def status() -> dict[str, Any]:
    """Return the state of each fix in this process, and how often it has acted."""
    activation = _process.activation
    targets = list(activation.targets.values()) if activation else []
    return snapshot([target.status() for target in targets])


def current_settings() -> Settings:
    """Return the settings in force, or the defaults if fixserve is not active."""
    activation = _process.activation
    return activation.settings if activation else Settings()


def call_formats() -> Sequence[CallFormat]:
    """Return the formats of tool calls that plugins have added."""
    activation = _process.activation
    # The gateway activates nothing, so it loads the plugins here.
    registry = activation.registry if activation else _installed_registry()
    return registry.call_formats


@cache
def _installed_registry() -> Registry:
    return Registry.installed()


def pipeline_of(server: str, *more: Hooks) -> Pipeline:
    """Return the hooks that run inside this server, followed by `more` of its adapter's own."""
    activation = _process.activation
    target = activation.targets.get(server) if activation else None
    decisions = target.decisions if target else ()
    fixes = [each.fix for each in decisions if each.active and not each.fix.layers]
    return Pipeline([*fixes, *more], current_settings().penalty_window)
