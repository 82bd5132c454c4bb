"""Holds what the matrix found, and the rules that turn observations into verdicts."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fixserve_compat.case import Check

Verdict = Literal["fixed", "not needed", "not covered", "broken", "error"]
_WORST_FIRST: tuple[Verdict, ...] = ("broken", "error", "fixed", "not needed")

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Run:
    """One case in one configuration."""

    checks: list[Check] = field(default_factory=list)
    error: str | None = None
    log: str = ""

    @property
    def faulty(self) -> bool:
        return not all(check.holds for check in self.checks)


@dataclass(frozen=True)
class CaseResult:
    """One case on one release, with the evidence of its three runs."""

    name: str
    description: str
    injected: bool
    verdict: Verdict
    reason: str
    runs: dict[str, Run]


def judge(unpatched: Run, patched: Run, without: Run) -> tuple[Verdict, str]:
    """Return a case's verdict and its reason. `without` ran patched, but without the fix."""
    if patched.faulty:
        return "broken", "the fault remains" if unpatched.faulty else "fixserve causes the fault"
    if error := unpatched.error or patched.error or without.error:
        return "error", f"the case could not run: {error}"
    if not unpatched.faulty:
        return "not needed", "the fault does not show unpatched, and fixserve does no harm"
    if not without.faulty:
        return "error", "the fault stays away without this fix, so the case does not prove it"
    return "fixed", "the fault shows unpatched, is gone patched, and returns without this fix"


@dataclass(frozen=True)
class Cell:
    """One fix on one release. `declared` is whether the fix claims to affect that release."""

    fix: str
    server: str
    version: str
    declared: bool
    verdict: Verdict
    reason: str
    cases: list[CaseResult] = field(default_factory=list)

    @property
    def problem(self) -> str | None:
        """Return why this cell fails the run, or None if it does not."""
        where = f"{self.fix} on {self.version}"
        if self.verdict in ("broken", "error"):
            is_unexpected = self.verdict == "broken" and not self.declared
            hint = " (outside its `affects`)" if is_unexpected else ""
            return f"{where} is {self.verdict}{hint}: {self.reason}"
        if self.declared != (self.verdict == "fixed"):
            return f"{where} is {self.verdict}, which its `affects` denies: correct `affects`"
        return None


def combine(cases: list[CaseResult]) -> tuple[Verdict, str]:
    """Return the worst verdict among a fix's cases, and its reason."""
    if not cases:
        return "error", "the fix has no case; add one through the fixserve_cases hook"
    worst = min(cases, key=lambda case: _WORST_FIRST.index(case.verdict))
    return worst.verdict, f"{worst.name}: {worst.reason}"


@dataclass(frozen=True)
class Report:
    """A whole run of the matrix. `notes` are problems that belong to no cell."""

    fixserve: str
    platform: str
    cells: list[Cell]
    notes: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        return [*self.notes, *(cell.problem for cell in self.cells if cell.problem)]

    def grids(self) -> dict[str, tuple[list[str], dict[str, list[Cell]]]]:
        """Return each server's versions, and for each of its fixes a cell for each version."""
        grids: dict[str, tuple[list[str], dict[str, list[Cell]]]] = {}
        for cell in self.cells:
            versions, rows = grids.setdefault(cell.server, ([], {}))
            if cell.version not in versions:
                versions.append(cell.version)
            rows.setdefault(cell.fix, []).append(cell)
        return grids

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, "problems": self.problems, **asdict(self)}
