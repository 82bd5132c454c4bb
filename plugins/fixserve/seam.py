"""How a fix attaches to an upstream: seams, wraps, and the stages that an adapter offers."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Generic, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Seam:
    """An upstream attribute that a fix relies on, written `module:name` or `module:Class.name`.

    It may be one that only the class's instances have. `parameters` are names that its signature
    must have, in that order. `versions` limits it to some releases, as in `<0.31.2`.
    """

    target: str
    _: KW_ONLY
    parameters: Sequence[str] = ()
    versions: str = ""


@dataclass(frozen=True)
class Wrap(Seam):
    """A seam whose calls go to `wrapper(wrapped, instance, *args, **kwargs)`.

    `instance` is None for a plain function, and `wrapped` is already bound to it otherwise. A
    property's wrapper is called when it is read.
    """

    wrapper: Callable[..., Any]


class Stage(Generic[F]):
    """A named point at which an adapter runs the `steps` of the fixes that are on.

    Its `seams` are checked, and those that are wraps put on once, when a first fix needs them.
    `order` names the fixes, the first to run first. Any other runs before them.
    """

    def __init__(self, *seams: Seam, order: str = "") -> None:
        self.seams = seams
        self.order = order.split()
        self.steps: list[F] = []
        self._ranks: list[int] = []

    def __call__(self, function: F, versions: str = "") -> "Step":
        return Step(self, function, versions)

    def add(self, fix_name: str, function: F) -> None:
        rank = self.order.index(fix_name) if fix_name in self.order else -1
        place = sum(other <= rank for other in self._ranks)
        self._ranks.insert(place, rank)
        self.steps.insert(place, function)

    def clear(self) -> None:
        self.steps, self._ranks = [], []


class WrapStage(Stage[Callable[..., Any]]):
    """A stage whose steps are wrappers of `targets`, as a `Wrap` has. The first is outermost."""

    def __init__(self, *targets: Seam, order: str = "", needs: Sequence[Seam] = ()) -> None:
        wraps = (Wrap(wrapper=self._run, **vars(target)) for target in targets)
        super().__init__(*wraps, *needs, order=order)

    def _run(self, wrapped: Callable[..., Any], instance: object, /, *args: Any, **kw: Any) -> Any:
        for step in reversed(self.steps):
            wrapped = partial(step, wrapped, instance)
        return wrapped(*args, **kw)


@dataclass(frozen=True)
class Step:
    """What one fix does at a stage, on the releases that `versions` names."""

    stage: Stage[Any]
    function: Callable[..., Any]
    versions: str = ""
