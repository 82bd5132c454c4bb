"""Chooses the releases, fixes and cases that a run of the matrix covers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from fixserve import Fix, FixserveError, Server
from fixserve.errors import suggestion
from fixserve.host.registry import Registry
from fixserve.host.selection import check_patterns, covers, matches
from fixserve_compat.case import Case, Upstream
from fixserve_compat.installs import environments
from fixserve_compat.installs.environments import Environment

Release = tuple[str, Callable[[], Environment]]


@dataclass(frozen=True)
class Column:
    """One release of a server, with the fixes and cases to run. `build` installs it."""

    server: Server
    version: str
    build: Callable[[], Environment]
    fixes: list[Fix]
    cases: list[Case]


@dataclass(frozen=True)
class Plan:
    """The columns of a run, and the problems that are known before it starts."""

    registry: Registry
    columns: list[Column]
    problems: list[str]


def cases_of(registry: Registry) -> list[Case]:
    """Return the cases of all plugins."""
    cases: list[Case] = []

    def accept(offered: list[Case]) -> None:
        for case in offered:
            SpecifierSet(case.versions)  # raises if it is malformed
            if case.fix not in registry.fixes:
                hint = suggestion(case.fix, registry.fixes)
                raise FixserveError(f"case {case.name} is for the unknown fix {case.fix}.{hint}")
        cases.extend(offered)

    registry.collect("fixserve_cases", accept)
    return cases


def upstreams_of(registry: Registry) -> list[Upstream]:
    """Return every release, oldest first."""
    found: dict[tuple[Version, str], Upstream] = {}

    def accept(offered: list[Upstream]) -> None:
        found.update({(Version(each.version), each.server): each for each in offered})

    registry.collect("fixserve_upstreams", accept)
    return [found[key] for key in sorted(found)]


def make_plan(
    registry: Registry,
    *,
    servers: Sequence[str] = (),
    versions: Sequence[str] = (),
    fixes: Sequence[str] = (),
    latest: bool = False,
    python: str | None = None,
    binary: str | None = None,
) -> Plan:
    """Turn the filters of `fixserve compat` into a plan, or raise with the remedy."""
    ways_to_choose = [way for way in (versions, latest, python or binary) if way]
    if len(ways_to_choose) > 1:
        raise FixserveError("--version, --latest and --python each choose the release. Give one.")
    for name in servers:
        if name not in registry.servers:
            hint = suggestion(name, registry.servers) or " `fixserve list` shows them."
            raise FixserveError(f"No server is called {name!r}.{hint}")
    check_patterns(fixes, registry.fixes.values())
    cases = cases_of(registry)
    upstreams = upstreams_of(registry)
    chosen = [
        fix
        for fix in registry.fixes.values()
        if matches(fix, fixes or ["*"]) and (not servers or fix.server in servers)
    ]
    chosen_servers = [registry.servers[name] for name in dict.fromkeys(f.server for f in chosen)]
    _check_versions(versions, [u for u in upstreams if u.server in {f.server for f in chosen}])

    columns = []
    problems = list(registry.problems)
    for server in chosen_servers:
        known = [upstream for upstream in upstreams if upstream.server == server.name]
        if not known and not (python or binary):
            if not server.app_pythons:
                problems.append(f"{server.name} has no release to run on; see fixserve_upstreams")
            elif server.name in servers or all(each.app_pythons for each in chosen_servers):
                raise FixserveError(
                    f"{server.name} is checked on your own install. Name it with --python."
                )
        own_fixes = [fix for fix in chosen if fix.server == server.name]
        own_cases = [case for fix in own_fixes for case in cases if case.fix == fix.id]
        own = environments.existing(server, python, binary)
        releases = _own(own) if python or binary else _releases(server, known, versions, latest)
        for version, build in releases:
            runnable = [case for case in own_cases if covers(case.versions, version)]
            columns.append(Column(server, version, build, own_fixes, runnable))
    if not columns and not problems:
        cause = (
            f"{python} has none of the chosen servers" if python else "The filters leave nothing"
        )
        raise FixserveError(f"{cause}. `fixserve list` shows the servers and their fixes.")
    return Plan(registry, columns, problems)


def _check_versions(patterns: Sequence[str], upstreams: list[Upstream]) -> None:
    known = [upstream.version for upstream in upstreams]
    for pattern in patterns:
        if not any(fnmatchcase(version, pattern) for version in known):
            raise FixserveError(
                f"No release matches {pattern!r}. Choose from {', '.join(known)}, or install "
                "another yourself and pass --python."
            )


def _own(environment: Environment | None) -> list[Release]:
    return [(environment.version, lambda: environment)] if environment else []


def _releases(
    server: Server, known: list[Upstream], versions: Sequence[str], latest: bool
) -> list[Release]:
    if latest:
        known = [environments.newest_release(server, u) if u.latest else u for u in known[-1:]]
    return [
        (upstream.version, partial(environments.build, server, upstream))
        for upstream in known
        if any(fnmatchcase(upstream.version, pattern) for pattern in versions or ["*"])
    ]
