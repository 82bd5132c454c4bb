"""The start-up stub: waits for a target package, then loads fixserve.

Every Python program pays for this file, so it imports nothing that is not already loaded.
It also has to parse on Pythons that are too old for fixserve, hence the quoted annotations.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType
    from typing import Any

# This file runs as a copy outside the package, and knows nothing of it but this name.
_ENTRY_POINT = "fixserve.boot.startup"


class ImportWatcher:
    """Calls `on_import(name)` once one of `packages` has been imported."""

    def __init__(self, packages: "Iterable[str]", on_import: "Callable[[str], None]") -> None:
        self._packages = set(packages)
        self._on_import = on_import
        self._searching: "set[str]" = set()
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        self._packages.clear()
        # A new list, because an import in progress may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in self._packages or name in self._searching:
            return None
        from importlib.util import find_spec

        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            loader: "Any" = _NotifyingLoader(spec.loader, self)
            spec.loader = loader
        return spec

    def imported(self, name: str) -> None:
        if name in self._packages:
            self._packages.discard(name)
            self._on_import(name)


class _StubWatcher(ImportWatcher):
    """The stub's own watcher, which a stub that is installed later stops."""

    def replace_fixserve_stub(self) -> None:
        self.stop()


class _NotifyingLoader:
    """Passes everything on to the real loader, and notifies the watcher after the import."""

    def __init__(self, loader: "Any", watcher: ImportWatcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        spec: "Any" = module.__spec__
        spec.loader = self._loader
        module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._watcher.imported(spec.name)

    def get_code(self, name: str) -> "CodeType":
        """Import a module that `python -m` would only run, and then return its code."""
        from importlib import import_module

        spec: "Any" = import_module(name).__spec__
        code: "CodeType" = spec.loader.get_code(name)
        return code


class Lender:
    """Finds `names` in fixserve's own environment. It is asked last, so it shadows nothing."""

    def __init__(self, paths: "list[str]") -> None:
        self.names = {"fixserve", "packaging", "pluggy", "tomli", "wrapt"}
        self.paths = paths
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in self.names:
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, self.paths)


def install(packages: "list[str]", paths: "list[str]", announce: bool) -> None:
    """Activate fixserve, found under `paths`, when one of `packages` is imported."""
    if os.environ.get("FIXSERVE_DISABLE") == "*":
        return

    def load(package: str) -> None:
        watcher.stop()
        try:
            lender = Lender(paths)
            from importlib import import_module

            import_module(_ENTRY_POINT).activate_at_startup(lender, announce)
        except Exception as error:
            message = "fixserve: {} runs without fixes: {}: {}"
            message = message.format(package, type(error).__name__, error)
            if os.environ.get("FIXSERVE_STRICT", "").lower() in ("1", "true", "yes", "on"):
                raise SystemExit(message) from error
            print(message, file=sys.stderr)

    # `fixserve run` in an enabled environment installs a second stub, and that one counts. The
    # first may be a copy from another release, so the name of this method must not change.
    for finder in sys.meta_path:
        if hasattr(finder, "replace_fixserve_stub"):
            finder.replace_fixserve_stub()
    watcher = _StubWatcher(packages, load)
