"""Holds what the check found for each model, and the rule that turns gaps into verdicts."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fixserve_compat.architectures.session.results import Session
from fixserve_compat.matrix.results import FORMAT_VERSION

Verdict = Literal["right", "rounding", "wrong", "fails"]
_WORST_FIRST: tuple[Verdict, ...] = ("fails", "wrong", "rounding", "right")

# Reordering sums in float32 moves a log-probability by far less than this.
EXACT = 0.001


@dataclass(frozen=True)
class Scene:
    """The verdict on one request. `gap` is None where it has an `error`, or gave no numbers."""

    name: str
    verdict: Verdict
    gap: float | None
    computed_tokens: int | None = None
    error: str = ""

    @property
    def is_fault(self) -> bool:
        return self.verdict in ("wrong", "fails")


def judge(gap: float, rounding: float) -> Verdict:
    """Return the verdict on a gap. `rounding` is the largest that the precision explains."""
    if gap <= EXACT:
        return "right"
    return "rounding" if gap <= rounding else "wrong"


@dataclass(frozen=True)
class Outcome:
    """Holds all scenes on one server.

    `notes` are what fixserve's status says that it turned off.
    """

    scenes: list[Scene]
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        return min((scene.verdict for scene in self.scenes), key=_WORST_FIRST.index)

    @property
    def faults(self) -> list[Scene]:
        return [scene for scene in self.scenes if scene.is_fault]

    def __str__(self) -> str:
        largest = max((scene.gap or 0.0 for scene in self.scenes), default=math.nan)
        if not self.faults:
            return self.verdict if self.verdict == "right" else f"rounding, gap {largest:.2g}"
        count = f"{self.verdict} in {len(self.faults)} of {len(self.scenes)}"
        return count if self.verdict == "fails" else f"{count}, gap {largest:.2g}"


@dataclass(frozen=True)
class Finding:
    """One model, bare and patched."""

    model: str
    layout: str
    rounding: float
    bare: Outcome
    patched: Outcome

    @property
    def worse_than_bare(self) -> list[str]:
        faulty = {scene.name for scene in self.bare.faults}
        return [scene.name for scene in self.patched.faults if scene.name not in faulty]


@dataclass(frozen=True)
class Survey:
    """One release of one server. `unchecked` has the reason for each model that was left out.

    Only a user's own model has a `session`. A server `is_optional` if the user did not name it, and
    another could load that model.
    """

    server: str
    version: str
    findings: list[Finding]
    unchecked: dict[str, str]
    session: Session | None = None
    is_optional: bool = False

    @property
    def problems(self) -> list[str]:
        where = f"{self.server} {self.version}"
        problems = []
        if not self.findings and not self.is_optional:
            problems.append(f"{where}: no model could be checked")
        for finding in self.findings:
            for scene in finding.patched.faults:
                fault = scene.error or f"gap {scene.gap}"
                if scene.name in finding.worse_than_bare:
                    fault += " (worse than bare)"
                problems.append(f"{finding.model} on {where}: {scene.name}: {fault}")
        return problems


def as_json(surveys: list[Survey]) -> dict[str, Any]:
    problems = [problem for survey in surveys for problem in survey.problems]
    return {"format": FORMAT_VERSION, "problems": problems, "surveys": list(map(_fields, surveys))}


def _fields(survey: Survey) -> dict[str, Any]:
    fields = asdict(survey)
    if survey.session:
        figures = [each._asdict() | {"ratio": each.ratio} for each in survey.session.figures]
        fields["session"]["figures"] = figures
    return fields


def from_json(saved: dict[str, Any]) -> list[Survey]:
    """Read a report that `as_json` wrote."""

    def outcome(fields: dict[str, Any]) -> Outcome:
        return Outcome([Scene(**scene) for scene in fields["scenes"]], fields["notes"])

    def finding(fields: dict[str, Any]) -> Finding:
        sides: dict[str, Any] = {side: outcome(fields[side]) for side in ("bare", "patched")}
        return Finding(**(fields | sides))

    def survey(fields: dict[str, Any]) -> Survey:
        parts: dict[str, Any] = {"findings": list(map(finding, fields["findings"]))}
        if fields.get("session"):
            parts["session"] = Session.from_json(fields["session"])
        return Survey(**(fields | parts))

    return list(map(survey, saved["surveys"]))
