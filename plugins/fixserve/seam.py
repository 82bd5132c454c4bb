"""How a fix attaches to an upstream: seams, wraps, and the stages that an adapter offers."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial, wraps
from inspect import Parameter, signature
from itertools import takewhile
from typing import Any, Generic, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
# Goes on with a call that returns T. Its keywords change those of the arguments.
Proceed = Callable[..., T]
Arguments = dict[str, Any]
# What a step before a call returns.
Changes = Arguments | None


@dataclass(frozen=True)
class Seam:
    """An upstream attribute that a fix relies on, written `module:name` or `module:Class.name`.

    It may be one that only the class's instances have. `parameters` are names that its signature
    must have, in that order, with a `*` before the first that may follow others. `versions` limits
    it to some releases, as in `<0.31.2`, and `if_module_exists` to those that have its module.
    """

    target: str
    _: KW_ONLY
    parameters: Sequence[str] = ()
    versions: str = ""
    if_module_exists: bool = False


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
        del self.steps[:], self._ranks[:]


class WrapStage(Stage[Callable[..., Any]]):
    """A stage at the calls of `targets`. The first step is outermost.

    A step `(proceed, instance, /, NAME, ...)` runs around the call. One that takes `result` first
    runs after it, and may return another. Any other runs before it, takes only the instance first,
    and may return changed arguments. Each may leave out the instance. It gets the arguments that
    it names, however the caller has passed them. One that is keyword-only is not passed on.
    """

    def __init__(self, *targets: Seam, order: str = "", needs: Sequence[Seam] = ()) -> None:
        super().__init__(order=order)
        self.seams = (*(Wrap(wrapper=_wrapper(t, self.steps), **vars(t)) for t in targets), *needs)

    def add(self, fix_name: str, function: Callable[..., Any]) -> None:
        super().add(fix_name, _with_arguments(function))


@dataclass(frozen=True)
class Step:
    """What one fix does at a stage, on the releases that `versions` names."""

    stage: Stage[Any]
    function: Callable[..., Any]
    versions: str = ""


def wrap_with(seam: Seam, step: Callable[..., Any]) -> Wrap:
    """For a seam that needs only this one step, written as for a `WrapStage`."""
    return Wrap(wrapper=wraps(step)(_wrapper(seam, [_with_arguments(step)])), **vars(seam))


def _wrapper(seam: Seam, steps: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    positions: list[str] = []

    def run(wrapped: Callable[..., T], instance: object, /, *args: Any, **kwargs: Any) -> T:
        if args and not positions:
            positions[:] = _positional_names(wrapped, seam)
        names = positions[: len(args)]

        def call(given: Arguments) -> T:
            by_name = {name: value for name, value in given.items() if name not in names}
            return wrapped(*map(given.get, names), *args[len(names) :], **by_name)

        for step in reversed(steps):
            call = partial(step, call, instance)
        return call(dict(zip(names, args, strict=False), **kwargs))

    return run


def _positional_names(function: Callable[..., Any], seam: Seam) -> list[str]:
    """The seam has to tell them if a host's own wrapper hides them."""
    parameters = signature(function).parameters
    if any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
        return [*takewhile("*".__ne__, seam.parameters)]
    return [name for name in parameters if name != "self"]


def _with_arguments(step: Callable[..., Any]) -> Callable[..., Any]:
    kinds = {name: each.kind for name, each in signature(step).parameters.items()}
    first, fixed = next(iter(kinds), ""), [*kinds.values()].count(Parameter.POSITIONAL_ONLY)
    names, takes_all = [*kinds][fixed:], Parameter.VAR_KEYWORD in kinds.values()
    own = [name for name in names if kinds[name] is Parameter.KEYWORD_ONLY]

    def run(onward: Callable[[Arguments], Any], instance: object, given: Arguments) -> Any:
        named = given if takes_all else {name: given[name] for name in names if name in given}
        if own:
            given = {name: value for name, value in given.items() if name not in own}
        if first == "proceed":
            return step(*(lambda **changes: onward(given | changes), instance)[:fixed], **named)
        if first != "result":
            return onward(given | (step(*(instance,)[:fixed], **named) or {}))
        other = step(*(result := onward(given), instance)[:fixed], **named)
        return result if other is None else other

    return run
