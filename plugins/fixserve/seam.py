"""Attaches a fix to an upstream, through seams, wraps, and the stages that an adapter offers."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from functools import partial, wraps
from inspect import Parameter, signature
from itertools import takewhile
from typing import Any, Generic, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
# Continues a call that returns T. Keyword arguments replace the call's own.
Proceed = Callable[..., T]
Arguments = dict[str, Any]
# A step before a call returns the arguments that it changes, or None.
Changes = Arguments | None
_NextCall = Callable[[Arguments], Any]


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


class Timing(Enum):
    """Says when a step runs. Each value is how the signature of such a step begins."""

    BEFORE = "(instance, /, ...)"
    AFTER = "(result, instance, /, ...)"
    AROUND = "(proceed, instance, /, ...)"

    @staticmethod
    def of(step: Callable[..., Any]) -> "Timing":
        """Return the timing that the name of the step's first parameter stands for."""
        first = next(iter(signature(step).parameters), "")
        return {"result": Timing.AFTER, "proceed": Timing.AROUND}.get(first, Timing.BEFORE)


class Stage(Generic[F]):
    """A named point at which an adapter runs the `steps` of the fixes that are on.

    Its `seams` are checked, and those that are wraps put on once, when a first fix needs them.
    The steps run in their server's `step_order`.
    """

    def __init__(self, *seams: Seam) -> None:
        self.seams = seams
        self.steps: list[F] = []
        self._ranks: list[int] = []

    def __call__(self, function: F, versions: str = "") -> "Step":
        return Step(self, function, versions)

    def add(self, function: F, rank: int) -> None:
        """Add a step, to run after all those whose rank is not higher."""
        place = bisect_right(self._ranks, rank)
        self._ranks.insert(place, rank)
        self.steps.insert(place, function)

    def clear(self) -> None:
        self.steps.clear()
        self._ranks.clear()


class WrapStage(Stage[Callable[..., Any]]):
    """A stage at the calls of `targets`. The first step is outermost.

    A step's signature begins as its `Timing` shows, and may leave out the instance. After the `/`
    it gets the arguments that it names, however the caller has passed them. An argument that it
    takes as keyword-only is not passed on.
    """

    def __init__(self, *targets: Seam, needs: Sequence[Seam] = ()) -> None:
        super().__init__()
        own = [Wrap(wrapper=_wrapper(target, self.steps), **vars(target)) for target in targets]
        self.seams = (*own, *needs)

    def add(self, function: Callable[..., Any], rank: int) -> None:
        super().add(_with_arguments(function), rank)


@dataclass(frozen=True)
class Step:
    """Says what one fix does at a stage, on the releases that `versions` names."""

    stage: Stage[Any]
    function: Callable[..., Any]
    versions: str = ""


def wrap_with(seam: Seam, step: Callable[..., Any]) -> Wrap:
    """Return a wrap for a seam that needs only this one step, written as for a `WrapStage`."""
    wrapper = _wrapper(seam, [_with_arguments(step)])
    return Wrap(wrapper=wraps(step)(wrapper), **vars(seam))


def _wrapper(seam: Seam, steps: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """Return a wrapper that names the arguments of a call, and passes them through `steps`."""
    positional_names: list[str] = []

    def run(wrapped: Callable[..., T], instance: object, /, *args: Any, **kwargs: Any) -> T:
        if args and not positional_names:
            positional_names[:] = _positional_names(wrapped, seam)
        given = dict(zip(positional_names, args, strict=False))
        given.update(kwargs)

        def call(arguments: Arguments) -> T:
            if arguments is given:  # no step has changed one, as in most calls for a token
                return wrapped(*args, **kwargs)
            names = positional_names[: len(args)]
            by_position = [arguments.get(name) for name in names]
            by_name = {name: value for name, value in arguments.items() if name not in names}
            return wrapped(*by_position, *args[len(names) :], **by_name)

        for step in reversed(steps):
            call = partial(step, call, instance)
        return call(given)

    return run


def _positional_names(function: Callable[..., Any], seam: Seam) -> list[str]:
    """Return the names of a function's parameters, or the seam's if a wrapper hides them."""
    parameters = signature(function).parameters
    if any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
        return list(takewhile(lambda name: name != "*", seam.parameters))
    return [name for name in parameters if name != "self"]


def _with_arguments(step: Callable[..., Any]) -> Callable[[_NextCall, object, Arguments], Any]:
    """Return a function that gives `step` the arguments that it names, at the step's time."""
    timing = Timing.of(step)
    kinds = {name: each.kind for name, each in signature(step).parameters.items()}
    # The step takes this many of the values that its timing puts before the `/`.
    leading = list(kinds.values()).count(Parameter.POSITIONAL_ONLY)
    names = list(kinds)[leading:]
    takes_all = Parameter.VAR_KEYWORD in kinds.values()
    consumed = [name for name in names if kinds[name] is Parameter.KEYWORD_ONLY]

    def run(call_next: _NextCall, instance: object, given: Arguments) -> Any:
        named = given
        if not takes_all:
            named = {}
            for name in names:
                if name in given:
                    named[name] = given[name]
        if consumed:
            given = {name: value for name, value in given.items() if name not in consumed}

        if timing is Timing.BEFORE:
            changes = step(instance, **named) if leading else step(**named)
            return call_next(given | changes if changes else given)

        if timing is Timing.AFTER:
            result = call_next(given)
            before_slash: tuple[object, ...] = (result, instance)[:leading]
            replacement = step(*before_slash, **named)
            return result if replacement is None else replacement

        def proceed(**changes: Any) -> Any:
            return call_next(given | changes if changes else given)

        before_slash = (proceed, instance)[:leading]
        return step(*before_slash, **named)

    return run
