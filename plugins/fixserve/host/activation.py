"""Turns the fixes on and off in this process."""

import os
import sys
import threading
from collections.abc import Sequence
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


@dataclass
class _Activation:
    registry: Registry
    settings: Settings
    announce: bool
    watcher: ImportWatcher | None = None
    targets: dict[str, Target] = field(default_factory=dict)

    def patch(self, imported: str) -> None:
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
            self._report(target, decisions, heading=imported == server.package)

    def _report(self, target: Target, decisions: list[Decision], *, heading: bool) -> None:
        skipped = [decision for decision in decisions if decision.state == "skipped"]
        if self.announce:
            sys.stderr.writelines(f"{line}\n" for line in _heading(target, is_first=heading))
            sys.stderr.writelines(f"{line}\n" for line in remarks(decisions))
        else:
            for decision in skipped:
                logger.warning("fixserve: %s skipped: %s", decision.fix.id, decision.reason)
        if skipped and self.settings.strict:
            ids = ", ".join(decision.fix.id for decision in skipped)
            raise FixserveError(f"Strict mode: {ids} did not apply. Disable those, or drop strict.")


def _heading(target: Target, *, is_first: bool) -> list[str]:
    """A gateway says this for its child. A server's own fixes come later than its library's."""
    count = sum(decision.active for decision in target.decisions)
    name = f"fixserve {__version__}: {target.server.name} {target.version}"
    state = f"{count} fixes on" if is_first else f"{count} fixes on with its server's"
    is_serving = not (is_first and target.server.serving_module)
    page = "; its server shows them at /fixserve/" * (is_serving and bool(target.server.wraps))
    return [] if private_folder() else [f"{name}, {state}{page}"]


_lock = threading.RLock()
_current: _Activation | None = None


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

    The arguments rank as flags do. Once active, a further call changes nothing.
    """
    flags: dict[str, object] = {"only": only, "disable": disable, "strict": strict}
    flags |= {"penalty_window": penalty_window, "checkpoint_bytes": checkpoint_bytes}
    flags |= {"alias": alias, "disk_cache_bytes": disk_cache_bytes, "memory_bytes": memory_bytes}
    start(Registry.installed(), load_settings(flags, config))


def start(
    registry: Registry, settings: Settings, *, announce: bool = False, on_import: bool = False
) -> None:
    """`on_import` says that the import of a server has only just ended."""
    global _current
    with _lock:
        if _current is not None:
            return
        check_setup(registry, settings)
        sys.stderr.writelines(f"{line}\n" for line in settings.files_notice())
        for problem in registry.problems:
            logger.warning("fixserve: %s", problem)
        _current = activation = _Activation(registry, settings, announce)
        servers = registry.servers.values()
        packages = {name for s in servers for name in (s.package, s.serving_module) if name}
        activation.watcher = ImportWatcher(packages - sys.modules.keys(), activation.patch)
        apps = {server.package for server in servers if server.app_pythons}
        for package in sorted(packages & sys.modules.keys()):
            if package in apps and is_being_imported(package):  # it has imported its library
                after_import(package, partial(_patch_app, activation, package))
                continue
            with just_imported(package) if on_import else nullcontext():
                activation.patch(package)


def _patch_app(activation: _Activation, package: str) -> None:
    if activation is _current:
        activation.patch(package)


def check_setup(registry: Registry, settings: Settings) -> None:
    """Refuses an unknown fix id, a folder's harmful key, and in strict mode a broken plugin."""
    if registry.problems and settings.strict:
        raise FixserveError(f"Strict mode: {registry.problems[0]}. Remove it, or drop strict.")
    check_patterns((*settings.only, *settings.disable), registry.fixes.values())
    check_folder_file(settings, list(registry.fixes.values()))


def deactivate() -> None:
    """Take every fix off again."""
    global _current
    with _lock:
        if _current is not None:
            if _current.watcher is not None:
                _current.watcher.stop()
            for target in _current.targets.values():
                target.undo()
        _current = None


def status() -> dict[str, Any]:
    """The state of each fix in this process and how often it acted."""
    targets = list(_current.targets.values()) if _current else []
    return snapshot([target.status() for target in targets])


def current_settings() -> Settings:
    return _current.settings if _current else Settings()


def call_formats() -> Sequence[CallFormat]:
    """Those of the plugins. The gateway activates nothing, and so loads them here."""
    return (_current.registry if _current else _installed()).call_formats


_installed = cache(Registry.installed)


def pipeline_of(server: str, *more: Hooks) -> Pipeline:
    """The hooks that run inside this server. Its adapter may have `more` of its own."""
    target = _current.targets.get(server) if _current else None
    decisions = target.decisions if target else ()
    fixes = [d.fix for d in decisions if d.active and not d.fix.layers]
    return Pipeline([*fixes, *more], current_settings().penalty_window)
