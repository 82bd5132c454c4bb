"""Waits for the end of an import that began before fixserve was loaded.

No finder is asked about it any more. But the import system clears a flag on its spec at the end.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_FLAG = "_initializing"


def is_being_imported(module: str) -> bool:
    return bool(getattr(sys.modules[module].__spec__, _FLAG, False))


def after_import(module: str, then: Callable[[], object]) -> None:
    spec: Any = sys.modules[module].__spec__
    usual = type(spec)

    def set_attribute(self: ModuleSpec, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name == _FLAG and not value:
            self.__class__ = usual
            if module in sys.modules:  # or else the import has failed
                then()

    spec.__class__ = type(usual.__name__, (usual,), {"__setattr__": set_attribute})
