"""Loads plugins and holds what they declare."""

import gc
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Any, TypeVar

import pluggy
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import fixserve.hookspecs as hookspecs
from fixserve.call_format import CallFormat
from fixserve.errors import FixserveError, suggestion
from fixserve.fix import Fix, Server

T = TypeVar("T")

ENTRY_POINT_GROUP = "fixserve"
_FIX_ID = re.compile(r"[a-z0-9-]+\.[a-z0-9-]+")


def entry_points(extra_paths: Sequence[str] = ()) -> list[metadata.EntryPoint]:
    """Return the plugins installed here or under `extra_paths`, the built-in one first."""
    found = list(metadata.entry_points(group=ENTRY_POINT_GROUP))
    for distribution in metadata.distributions(path=list(extra_paths)):
        found += distribution.entry_points.select(group=ENTRY_POINT_GROUP)
    unique = {point.value: point for point in found}
    return sorted(unique.values(), key=lambda point: (point.name != "builtin", point.name))


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector. Importing hundreds of modules would have it walk a server's heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Registry:
    """The servers and fixes of all plugins. A faulty plugin goes into `problems`, not in here."""

    def __init__(self, plugins: Iterable[tuple[str, Callable[[], object]]]) -> None:
        self.problems: list[str] = []
        self.servers: dict[str, Server] = {}
        self.fixes: dict[str, Fix] = {}
        self.call_formats: list[CallFormat] = []
        self._manager = pluggy.PluginManager("fixserve")
        self._manager.add_hookspecs(hookspecs)
        for name, load in plugins:
            try:
                with _without_garbage_collection():
                    self._manager.register(load(), name)
            except (Exception, SystemExit) as error:
                self._skip(name, error)
        self.collect("fixserve_servers", self._add_servers)
        self.collect("fixserve_fixes", self._add_fixes)
        self.collect("fixserve_call_formats", self._add_call_formats)

    @classmethod
    def installed(cls, extra_paths: Sequence[str] = ()) -> "Registry":
        return cls((point.name, point.load) for point in entry_points(extra_paths))

    def collect(self, hook: str, accept: Callable[[list[Any]], object]) -> None:
        """Hand each plugin's answer to `accept`. One plugin's error does not stop the others."""
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            try:
                accept(list(implementation.function() or ()))
            except (Exception, SystemExit) as error:
                self._skip(implementation.plugin_name, error)

    def fixes_of(self, server: str) -> list[Fix]:
        return [fix for fix in self.fixes.values() if fix.server == server]

    def _skip(self, plugin: str, error: BaseException) -> None:
        self.problems.append(f"plugin {plugin!r} skipped: {type(error).__name__}: {error}")
        if self._manager.has_plugin(plugin):
            self._manager.unregister(name=plugin)

    def _add_servers(self, servers: list[Server]) -> None:
        for server in servers:
            is_python = server.package and (server.distribution or server.app_pythons)
            is_native = server.program and server.backend
            if not (is_python or is_native):
                needs = "a package and a distribution, or a program and a backend"
                raise FixserveError(f"server {server.name} needs {needs}.")
            # These raise for a malformed version.
            Version(server.oldest)
            Version(server.newest_tested or server.oldest)
        self.servers = _joined(self.servers, ((server.name, server) for server in servers))

    def _add_call_formats(self, formats: list[CallFormat]) -> None:
        if not all(each.opening.strip() for each in formats):
            raise FixserveError("a call format needs an opening mark.")
        self.call_formats += formats

    def _add_fixes(self, fixes: list[Fix]) -> None:
        known = list(self.fixes)
        for fix in fixes:
            if not _FIX_ID.fullmatch(fix.id):
                raise FixserveError(f"fix id {fix.id!r} must be SERVER.NAME, in a-z, 0-9 and -.")
            if fix.server not in self.servers:
                hint = suggestion(fix.server, self.servers)
                raise FixserveError(f"{fix.id} names a server that no plugin declares.{hint}")
            if missing := [needed for needed in fix.requires if needed not in known]:
                raise FixserveError(f"{fix.id} requires {missing[0]}, which must come before it.")
            for versions in (fix.affects, *(seam.versions for seam in fix.all_seams)):
                SpecifierSet(versions)  # raises for a malformed one
            known.append(fix.id)
        self.fixes = _joined(self.fixes, ((fix.id, fix) for fix in fixes))


def _joined(known: dict[str, T], added: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Return a copy of `known` with more items. A name may stand for only one item."""
    joined = dict(known)
    for name, item in added:
        if joined.setdefault(name, item) is not item:
            raise FixserveError(f"{name} is declared twice; give one of them another name.")
    return joined
