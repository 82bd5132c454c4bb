"""Tools for adapters: they name an upstream's parts in an environment that may not have it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Generic, TypeVar, cast

from fixserve import Seam, Wrap

T = TypeVar("T")
# An upstream function that returns T, and whose arguments are passed on unread.
Wrapped = Callable[..., T]


class LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        self._module = vars(self).get("_module") or import_module(self._name)
        return getattr(self._module, attribute)


@dataclass(frozen=True)
class Namespace:
    """A module of an upstream, or a class written `module:Class`, in some of its releases."""

    path: str
    versions: str = ""

    def __truediv__(self, name: str) -> "Namespace":
        return replace(self, path=f"{self.path}{'.' if ':' in self.path else ':'}{name}")

    def on(self, versions: str) -> "Namespace":
        return replace(self, versions=versions)

    def seam(self, name: str, parameters: str = "") -> Seam:
        return Seam((self / name).path, parameters=(*parameters.split(),), versions=self.versions)

    def seams(self, names: str) -> tuple[Seam, ...]:
        return tuple(map(self.seam, names.split()))

    def seams_of(self, protocol: type) -> tuple[Seam, ...]:
        """The public attributes of its type. A private one is declared by the code that uses it."""
        return self.seams(" ".join(name for name in protocol.__annotations__ if name[0] != "_"))

    def wrap(self, name: str, wrapper: Wrapped[object], parameters: str = "") -> Wrap:
        return Wrap(wrapper=wrapper, **vars(self.seam(name, parameters)))


def attached(owner: object, name: str, make: Callable[[], T]) -> T:
    """State that is made once, and lives as long as an object of the upstream."""
    if (key := f"fixserve_{name}") not in vars(owner):
        vars(owner)[key] = make()
    return cast(T, vars(owner)[key])


class Scoped(Generic[T]):
    """A value that a wrapper hands down to the wraps inside its own call."""

    def __init__(self) -> None:
        self._variable: ContextVar[T | None] = ContextVar("fixserve", default=None)
        self.get = self._variable.get

    @contextmanager
    def set(self, value: T) -> Iterator[T]:
        reset = self._variable.set(value)
        try:
            yield value
        finally:
            self._variable.reset(reset)
