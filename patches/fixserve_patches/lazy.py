"""Lets a fix name its server's modules in an environment that does not have them."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

# An upstream function, whose signature is not known here.
Wrapped = Callable[..., Any]


class LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        self._module = vars(self).get("_module") or import_module(self._name)
        return getattr(self._module, attribute)
