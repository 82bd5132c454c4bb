"""Decides, from the settings and a server's version alone, which fixes should apply."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, Literal

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from fixserve.errors import FixserveError, suggestion
from fixserve.fix import Fix, Server
from fixserve.host.settings import Settings
from fixserve.records import actions_of, details_of, note_of

State = Literal["on", "untested", "not needed", "disabled", "skipped"]
UNKNOWN_VERSION = "(unknown version)"


@dataclass(frozen=True)
class Decision:
    """Says whether a fix applies, and why not. `notice` is the fix's line at start-up."""

    fix: Fix
    state: State
    reason: str = ""
    notice: str = ""

    @property
    def active(self) -> bool:
        return self.state in ("on", "untested")

    def status(self) -> dict[str, Any]:
        """Return the fix's entry in the status."""
        return {
            "id": self.fix.id,
            "state": self.state,
            "reason": self.reason,
            "note": note_of(self.fix.id),
            "symptom": self.fix.symptom,
            "remedy": self.fix.remedy,
            "events": actions_of(self.fix.id),
            "latest": details_of(self.fix.id),
        }


def summary(decisions: Sequence[Decision]) -> list[str]:
    """Return a line for each decision, and then their notices."""
    width = max((len(decision.fix.id) for decision in decisions), default=0)
    lines = [
        f"  {each.state:<10}  {each.fix.id:<{width}}  {each.reason}".rstrip() for each in decisions
    ]
    return lines + _notices(decisions)


def remarks(decisions: Sequence[Decision]) -> list[str]:
    """Return the lines for start-up: the skipped fixes, untested releases, and the notices."""
    skipped = [decision for decision in decisions if decision.state == "skipped"]
    untested = {decision.reason for decision in decisions if decision.state == "untested"}
    warnings = [f"fixserve: fixes are {reason}" for reason in sorted(untested)]
    return summary(skipped) + warnings + _notices(decisions)


def _notices(decisions: Sequence[Decision]) -> list[str]:
    return [decision.notice for decision in decisions if decision.notice]


def as_shown(version: str) -> str:
    """Return a version as its makers write it, without the epoch that only serves to sort it."""
    return version.rpartition("!")[2]


@cache
def covers(versions: str, version: str) -> bool:
    """Return whether a specifier such as `<0.31` includes a version."""
    if version == UNKNOWN_VERSION:
        return True
    # A development build counts as the release that it leads to.
    return SpecifierSet(versions).contains(Version(version).base_version)


def matches(fix: Fix, patterns: Iterable[str]) -> bool:
    """Return whether one of the globs matches the fix's id or its name."""
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in (fix.id, fix.name))


def check_patterns(patterns: Iterable[str], fixes: Iterable[Fix]) -> None:
    """Raise FixserveError for a glob that matches no fix."""
    fixes = list(fixes)
    for pattern in patterns:
        if pattern != "*" and not any(matches(fix, [pattern]) for fix in fixes):
            hint = suggestion(pattern, [fix.id if "." in pattern else fix.name for fix in fixes])
            raise FixserveError(f"No fix matches {pattern!r}.{hint} `fixserve list` shows them.")


def turned_off(fixes: Sequence[Fix], settings: Settings) -> set[str]:
    """Return the ids of the fixes that `only` and `disable` leave off, on any release."""
    off = {fix.id for fix in fixes if _why_off(fix, settings, fixes)}
    while True:
        dependents = {fix.id for fix in fixes if off.intersection(fix.requires)}
        if dependents <= off:
            return off
        off |= dependents


def _why_off(fix: Fix, settings: Settings, siblings: Sequence[Fix]) -> str | None:
    if matches(fix, settings.disable):
        return "turned off by the `disable` setting"
    if settings.only and not _wanted(fix, settings.only, siblings):
        return "left out by the `only` setting"
    return None


def decide(
    fix: Fix, server: Server, version: str, settings: Settings, siblings: Sequence[Fix]
) -> Decision:
    """Decide whether a fix applies to a version. `siblings` are all the fixes of its server."""
    if reason := _why_off(fix, settings, siblings):
        return Decision(fix, "disabled", reason)
    if fix.setting and not getattr(settings, fix.setting):
        return Decision(fix, "disabled", f"needs the `{fix.setting}` setting")
    decision = _by_version(fix, server, version, settings, siblings)
    if decision.active and fix.notice:
        return replace(decision, notice=fix.notice(settings))
    return decision


def _by_version(
    fix: Fix, server: Server, version: str, settings: Settings, siblings: Sequence[Fix]
) -> Decision:
    if version == UNKNOWN_VERSION:
        return Decision(fix, "untested", "on, but the program does not tell its version")
    if Version(version) < Version(server.oldest):
        if fix.on_any_release:
            return Decision(fix, "untested", f"on, but tested only from {server.oldest}")
        return Decision(fix, "skipped", f"needs {server.name} {server.oldest} or newer")
    if not covers(fix.affects, version):
        return Decision(fix, "not needed", f"affects {server.name} {fix.affects}")
    required = [sibling for sibling in siblings if sibling.id in fix.requires]
    for needed in required:
        if decide(needed, server, version, settings, siblings).state == "disabled":
            return Decision(fix, "disabled", f"needs {needed.id}, which is disabled")
    if server.newest_tested and Version(version) > Version(server.newest_tested):
        return Decision(fix, "untested", f"on, but tested only up to {server.newest_tested}")
    return Decision(fix, "on")


def _wanted(fix: Fix, only: Sequence[str], siblings: Sequence[Fix]) -> bool:
    """Return whether `only` names a fix, or names one that requires it."""
    dependents = (sibling for sibling in siblings if fix.id in sibling.requires)
    return matches(fix, only) or any(_wanted(other, only, siblings) for other in dependents)
