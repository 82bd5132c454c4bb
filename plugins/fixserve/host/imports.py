"""Waits for the end of an import that began before fixserve was loaded.

No finder is asked about such a module again. But the import system clears a flag on the module's
spec when the import ends, and that can be watched.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_FLAG = "_initializing"


def is_being_imported(module: str) -> bool:
    return bool(getattr(sys.modules[module].__spec__, _FLAG, False))


def after_import(module: str, then: Callable[[], object]) -> None:
    """Call `then` once the import of a module, which is in progress, has succeeded."""
    spec: Any = sys.modules[module].__spec__
    original_class = type(spec)

    def set_attribute(self: ModuleSpec, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name == _FLAG and not value:
            self.__class__ = original_class
            if module in sys.modules:  # or else the import has failed
                then()

    spec.__class__ = type(
        original_class.__name__, (original_class,), {"__setattr__": set_attribute}
    )
