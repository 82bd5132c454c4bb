"""Chooses the releases and models that a check of architectures covers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase

from fixserve import FixserveError
from fixserve.errors import suggestion
from fixserve_compat.architectures.check import SERVERS, subject_of
from fixserve_compat.architectures.subject import Model, Recipe
from fixserve_compat.plan import Column, Plan
from fixserve_compat.testbed import Testbed

Work = list[tuple[Testbed, dict[str, Recipe]]]


def newest_columns(plan: Plan) -> list[Column]:
    return list({column.server.name: column for column in plan.columns}.values())


def recipes_of(testbed: Testbed) -> dict[str, Recipe]:
    with testbed.unpatched() as lab:
        return subject_of(testbed.environment.server.name).recipes(lab)


def prepare(
    plan: Plan,
    columns: list[Column],
    stack: ExitStack,
    choice: Sequence[str] | Model,
    say: Callable[[str], object],
) -> Work:
    """`choice` is a user's model, or patterns for the names of architectures."""
    work: Work = []
    for column in (column for column in columns if column.server.name in SERVERS):
        say(f"preparing {column.server.name} {column.version}")
        testbed = stack.enter_context(Testbed(column.build(), plan.registry))
        if isinstance(own := choice, Model):
            work.append((testbed, {own.name: _ready(own)}))
        else:
            work.append((testbed, recipes_of(testbed)))
    if not work:
        raise FixserveError(f"Architectures are checked on {', '.join(SERVERS)}. Choose one.")
    return work if isinstance(choice, Model) or not choice else _matching(work, choice)


def _ready(model: Model) -> Recipe:
    return lambda _: [model]


def _matching(work: Work, patterns: Sequence[str]) -> Work:
    names = [name for _, recipes in work for name in recipes]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            hint = suggestion(pattern, names) or " docs/architectures.md lists them."
            raise FixserveError(f"No architecture matches {pattern!r}.{hint}")
    chosen = (
        (testbed, {n: r for n, r in recipes.items() if any(fnmatchcase(n, p) for p in patterns)})
        for testbed, recipes in work
    )
    return [(testbed, recipes) for testbed, recipes in chosen if recipes]
