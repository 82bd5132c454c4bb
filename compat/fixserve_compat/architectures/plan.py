"""Chooses the releases and models that a check of architectures covers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase

from fixserve import FixserveError
from fixserve.errors import suggestion
from fixserve_compat.architectures.check import SERVERS, subject_of
from fixserve_compat.architectures.subject import Recipe
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.matrix.plan import Column, Plan

Work = list[tuple[Testbed, dict[str, Recipe]]]


def newest_columns(plan: Plan) -> list[Column]:
    """Return the last column of each server."""
    return list({column.server.name: column for column in plan.columns}.values())


def recipes_of(testbed: Testbed) -> dict[str, Recipe]:
    with testbed.unpatched() as lab:
        return subject_of(testbed.environment.server.name).recipes(lab)


def testbeds_of(
    plan: Plan, columns: list[Column], stack: ExitStack, say: Callable[[str], object]
) -> list[Testbed]:
    """Install the chosen releases of the servers that can be checked."""
    testbeds = []
    for column in columns:
        if column.server.name not in SERVERS:
            continue
        say(f"preparing {column.server.name} {column.version}")
        testbeds.append(stack.enter_context(Testbed(column.build(), plan.registry)))
    if not testbeds:
        raise FixserveError(f"Architectures are checked on {', '.join(SERVERS)}. Choose one.")
    return testbeds


def work_for(testbeds: list[Testbed], patterns: Sequence[str]) -> Work:
    """Return the architectures whose names match a pattern, or all if there is none."""
    work = [(testbed, recipes_of(testbed)) for testbed in testbeds]
    return _matching(work, patterns) if patterns else work


def _matching(work: Work, patterns: Sequence[str]) -> Work:
    names = [name for _, recipes in work for name in recipes]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            hint = suggestion(pattern, names) or " docs/architectures.md lists them."
            raise FixserveError(f"No architecture matches {pattern!r}.{hint}")
    chosen: Work = []
    for testbed, recipes in work:
        matching = {
            name: recipe
            for name, recipe in recipes.items()
            if any(fnmatchcase(name, pattern) for pattern in patterns)
        }
        if matching:
            chosen.append((testbed, matching))
    return chosen
