"""Writes the findings as rows of text, for a terminal and for the docs."""

from fixserve.errors import readable_size
from fixserve_compat.architectures.findings import Finding, Scene, Survey
from fixserve_compat.architectures.session.results import Session
from fixserve_compat.matrix.render import markdown_table, markdown_text

HEADERS = ("model", "state", "bare", "under fixserve")
SCENE_HEADERS = ("scene", "bare", "under fixserve")
SESSION_HEADERS = ("figure", "bare", "under fixserve", "ratio")


def rows(survey: Survey) -> list[list[str]]:
    return [
        [
            each.model,
            each.layout,
            str(each.bare),
            ". ".join([str(each.patched), *each.patched.notes]),
        ]
        for each in survey.findings
    ]


def scene_rows(finding: Finding) -> list[list[str]]:
    def cell(scene: Scene) -> str:
        has_gap = scene.verdict != "right" and scene.gap is not None
        return f"{scene.verdict}, gap {scene.gap:.2g}" if has_gap else scene.verdict

    bare = {scene.name: cell(scene) for scene in finding.bare.scenes}
    return [[scene.name, bare.get(scene.name, ""), cell(scene)] for scene in finding.patched.scenes]


def session_rows(session: Session) -> list[list[str]]:
    def cell(value: float | None, unit: str) -> str:
        if value is None:
            return "-"
        if unit == "bytes":
            return readable_size(int(value))
        decimals = {"s": 2, "tokens/s": 1}.get(unit, 0)
        return f"{value:,.{decimals}f} {unit}"

    return [
        [
            figure.name,
            cell(figure.bare, figure.unit),
            cell(figure.patched, figure.unit),
            "-" if figure.ratio is None else f"{figure.ratio:.2f}",
        ]
        for figure in session.figures
    ]


def session_notes(session: Session) -> list[str]:
    """Return where the session ran, how to read it, and what went wrong in it."""
    notes = [
        f"It ran on {session.device}. The machine: {session.machine}.",
        f"A ratio is fixserve's figure over the bare one. Memory is {session.memory_measure}.",
    ]
    for label, side in (("Bare", session.bare), ("Under fixserve", session.patched)):
        notes += (f"{label}, {turn.name}: {turn.error}" for turn in side.turns if turn.error)
        if side.error:
            notes.append(f"{label}, the session ended early: {side.error}")
    return notes


def summary(survey: Survey) -> str:
    """Return a line that counts the models with faults."""
    bare = len([each for each in survey.findings if each.bare.faults])
    patched = len([each for each in survey.findings if each.patched.faults])
    worse = len([each for each in survey.findings if each.worse_than_bare])
    return (
        f"Models checked: {len(survey.findings)}. With a fault: {bare} bare, and {patched} under "
        f"fixserve. Worse than bare in any scene: {worse}."
    )


def as_markdown(surveys: list[Survey]) -> str:
    parts = []
    for survey in surveys:
        escaped = ([markdown_text(cell) for cell in row] for row in rows(survey))
        title = markdown_text(f"{survey.server} {survey.version}")
        parts += [f"### {title}", summary(survey), markdown_table(HEADERS, escaped)]
        if survey.session:
            parts.append(markdown_table(SESSION_HEADERS, session_rows(survey.session)))
            parts += map(markdown_text, session_notes(survey.session))
        if survey.unchecked:
            reasons = ([markdown_text(cell) for cell in item] for item in survey.unchecked.items())
            parts.append(markdown_table(("not checked", "why"), reasons))
    return "\n\n".join(parts) + "\n"
