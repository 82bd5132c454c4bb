"""Puts wraps on, all or none, and takes them off."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from types import ModuleType
from typing import Any

import wrapt

from fixserve.host.seams import SeamError, locate
from fixserve.seam import Seam, Wrap


class Patch:
    """One wrap in place.

    Someone may have wrapped the same attribute since, or kept a reference to it. So undoing
    turns the wrapper into a pass-through first, and removes it only once it is outermost.
    """

    def __init__(self, wrap: Wrap) -> None:
        self._owner, self._name = locate(wrap)
        self._original = inspect.getattr_static(self._owner, self._name)
        is_property = isinstance(self._original, property)
        if not (is_property or callable(getattr(self._owner, self._name))):
            raise SeamError(f"{wrap.target} is not callable")
        self._inherited = self._name not in vars(self._owner)
        self.enabled = True
        wrapper = wrap.wrapper

        def call(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            if self.enabled:
                return wrapper(wrapped, instance, *args, **kwargs)
            return wrapped(*args, **kwargs)

        def read(instance: Any) -> Any:
            return call(partial(self._original.__get__, instance), instance, (), {})

        self._proxy: object
        if is_property:
            self._proxy = self._original.getter(read)
        else:
            self._proxy = wrapt.FunctionWrapper(self._original, call)
        self._replace(self._original, self._proxy)
        _process.patches.append(self)

    def undo(self) -> None:
        self.enabled = False
        for patch in _process.patches[::-1]:
            if not patch.enabled:
                patch.remove_if_outermost()

    def remove_if_outermost(self) -> None:
        if vars(self._owner).get(self._name) is self._proxy:
            self._replace(self._proxy, self._original)
            if self._inherited:
                delattr(self._owner, self._name)
            _process.patches.remove(self)

    def _replace(self, old: object, new: object) -> None:
        setattr(self._owner, self._name, new)
        # Wrapping a name that a module only imported concerns that module alone.
        if isinstance(self._owner, ModuleType) and old.__module__ == self._owner.__name__:
            _rebind_imports(old, new)


@dataclass
class _Process:
    """The patches that are in place in this process, the oldest first.

    For a package that is `just_imported`, `loaded_before` has the modules that preceded it.
    """

    patches: list[Patch] = field(default_factory=list)
    loaded_before: dict[str, frozenset[str]] = field(default_factory=dict)


_process = _Process()


def apply_all(seams: Iterable[Seam]) -> list[Patch]:
    """Check every seam, then put on those that are wraps. On any error nothing stays on."""
    seams = list(seams)
    for seam in seams:
        locate(seam)
    patches: list[Patch] = []
    try:
        for seam in seams:
            if isinstance(seam, Wrap):
                patches.append(Patch(seam))
    except BaseException:
        undo_all(patches)
        raise
    return patches


def undo_all(patches: list[Patch]) -> None:
    while patches:
        patches.pop().undo()


@contextmanager
def just_imported(package: str) -> Iterator[None]:
    """Speed up the patching of a package whose import has only just ended.

    No module that was loaded before the package can hold its names yet, so those are not searched.
    """
    earlier = takewhile(lambda name: name.partition(".")[0] != package, list(sys.modules))
    _process.loaded_before[package] = frozenset(earlier)
    try:
        yield
    finally:
        del _process.loaded_before[package]


def _rebind_imports(old: object, new: object) -> None:
    """Replace `old` in every module that has already taken it with `from ... import`."""
    package = old.__module__.partition(".")[0]
    skipped = _process.loaded_before.get(package, ())
    for module_name, module in list(sys.modules.items()):
        # `isinstance` and `vars` would read the module's attributes, and so load a lazy module.
        if module_name in skipped or not issubclass(type(module), ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")
        if id(old) in map(id, list(names.values())):  # spares most modules the slow loop
            names.update({name: new for name, value in list(names.items()) if value is old})
