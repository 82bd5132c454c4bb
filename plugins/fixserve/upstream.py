"""Tools for adapters: they name an upstream's parts in an environment that may not have it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from importlib import import_module
from inspect import signature
from typing import Any, Generic, TypeVar, cast

from fixserve.seam import Seam, Wrap, WrapStage, wrap_with

T = TypeVar("T")


class LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        self._module = vars(self).get("_module") or import_module(self._name)
        return getattr(self._module, attribute)


class Attribute(Seam, Generic[T]):
    """The seam of a private attribute, and the function that reads it."""

    def __call__(self, owner: object) -> T:
        return cast(T, getattr(owner, self.target.rpartition(".")[2]))


@dataclass(frozen=True)
class Namespace:
    """A module of an upstream, or a class written `module:Class`, in some of its releases."""

    path: str
    versions: str = ""
    if_module_exists: bool = False

    def __truediv__(self, name: str) -> "Namespace":
        return replace(self, path=f"{self.path}{'.' if ':' in self.path else ':'}{name}")

    def on(self, versions: str) -> "Namespace":
        return replace(self, versions=versions)

    def seam(self, name: str, parameters: str = "") -> Seam:
        return Seam(
            (self / name).path,
            parameters=(*parameters.split(),),
            versions=self.versions,
            if_module_exists=self.if_module_exists,
        )

    def seams(self, names: str) -> tuple[Seam, ...]:
        return tuple(map(self.seam, names.split()))

    def seams_of(self, protocol: type) -> tuple[Seam, ...]:
        """The public attributes of its type. A private one is declared by the code that uses it."""
        return self.seams(" ".join(name for name in protocol.__annotations__ if name[0] != "_"))

    def attribute(self, name: str) -> Attribute[Any]:
        return Attribute(**vars(self.seam(name)))

    def stage(self, name: str, parameters: str = "", order: str = "") -> WrapStage:
        return WrapStage(self.seam(name, parameters), order=order)

    def function(self, name: str, parameters: str = "") -> "Function":
        """Return the place for a step at a function that only one fix wraps."""
        return Function(self, name, parameters)

    def wrap(self, name: str, step: Callable[..., object], parameters: str = "") -> Wrap:
        """Unless `parameters` say otherwise, those that `step` names are upstream's first."""
        taken = signature(step).parameters.values()
        named = (each.name for each in taken if each.kind is each.POSITIONAL_OR_KEYWORD)
        return wrap_with(self.seam(name, parameters or " ".join(named)), step)


@dataclass(frozen=True)
class Function:
    """A function or method of an upstream. Calling this with a step gives that step's wrap."""

    owner: Namespace
    name: str
    parameters: str = ""

    def __call__(self, step: Callable[..., object], versions: str = "") -> Wrap:
        owner = self.owner.on(versions) if versions else self.owner
        return owner.wrap(self.name, step, self.parameters)


def attached(owner: object, name: str, make: Callable[[], T]) -> T:
    """State that is made once, and lives as long as an object of the upstream."""
    if (key := f"fixserve_{name}") not in vars(owner):
        vars(owner)[key] = make()
    return cast(T, vars(owner)[key])


@contextmanager
def temporarily(owner: object, name: str, value: object) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)


class Scoped(Generic[T]):
    """A value that a wrapper hands down to the wraps inside its own call."""

    def __init__(self) -> None:
        self._variable: ContextVar[T | None] = ContextVar("fixserve", default=None)
        self.get = self._variable.get
        # For a loop that has no call to put a scope around.
        self.put = self._variable.set

    @contextmanager
    def set(self, value: T) -> Iterator[T]:
        reset = self._variable.set(value)
        try:
            yield value
        finally:
            self._variable.reset(reset)
