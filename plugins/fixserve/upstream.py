"""Tools for adapters: they name an upstream's parts in an environment that may not have it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from importlib import import_module
from inspect import signature
from types import ModuleType
from typing import Any, Generic, TypeVar, cast

from fixserve.seam import Seam, Wrap, WrapStage, wrap_with

T = TypeVar("T")


class LazyModule:
    """Stands for a module, and imports it when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._module: ModuleType | None = None

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        if self._module is None:
            self._module = import_module(self._name)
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
        """Return the namespace of a member, as in `Namespace("module") / "Class"`."""
        separator = "." if ":" in self.path else ":"
        return replace(self, path=f"{self.path}{separator}{name}")

    def on(self, versions: str) -> "Namespace":
        """Return this namespace, limited to the releases that `versions` names."""
        return replace(self, versions=versions)

    def seam(self, name: str, parameters: str = "") -> Seam:
        """Return the seam of a member. Spaces separate the `parameters` that it must have."""
        return Seam(
            (self / name).path,
            parameters=tuple(parameters.split()),
            versions=self.versions,
            if_module_exists=self.if_module_exists,
        )

    def seams(self, names: str) -> tuple[Seam, ...]:
        """Return a seam for each of the names, which spaces separate."""
        return tuple(map(self.seam, names.split()))

    def seams_of(self, protocol: type) -> tuple[Seam, ...]:
        """Return a seam for each public attribute that a protocol annotates.

        A private attribute is declared by the code that uses it.
        """
        public = [name for name in protocol.__annotations__ if not name.startswith("_")]
        return tuple(self.seam(name) for name in public)

    def attribute(self, name: str) -> Attribute[Any]:
        """Return the seam of a private attribute, which also reads it when it is called."""
        return Attribute(**vars(self.seam(name)))

    def stage(self, name: str, parameters: str = "") -> WrapStage:
        """Return a stage at the calls of a function, to which several fixes can add steps."""
        return WrapStage(self.seam(name, parameters))

    def function(self, name: str, parameters: str = "") -> "Function":
        """Return the place for a step at a function that only one fix wraps."""
        return Function(self, name, parameters)

    def wrap(self, name: str, step: Callable[..., object], parameters: str = "") -> Wrap:
        """Return a wrap that runs `step` at a function.

        Without `parameters`, the arguments that `step` names are taken to be upstream's first ones.
        """
        if not parameters:
            declared = signature(step).parameters.values()
            named = [each.name for each in declared if each.kind is each.POSITIONAL_OR_KEYWORD]
            parameters = " ".join(named)
        return wrap_with(self.seam(name, parameters), step)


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
    """Return state that lives as long as an object of the upstream. The first call makes it."""
    key = f"fixserve_{name}"
    # Not `setattr`: an MLX module would take a dict or a list for one of its parameters.
    attributes: dict[str, T] = vars(owner)
    if key not in attributes:
        attributes.setdefault(key, make())  # another thread may have been quicker
    return attributes[key]


@contextmanager
def temporarily(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute for the length of a `with` block."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


class Scoped(Generic[T]):
    """A value that a wrapper hands down to the wraps inside its own call."""

    def __init__(self) -> None:
        self._variable: ContextVar[T | None] = ContextVar("fixserve", default=None)
        self.get = self._variable.get
        # `put` sets the value for good. It is for a loop that has no call to put a scope around.
        self.put = self._variable.set

    @contextmanager
    def set(self, value: T) -> Iterator[T]:
        reset = self._variable.set(value)
        try:
            yield value
        finally:
            self._variable.reset(reset)
