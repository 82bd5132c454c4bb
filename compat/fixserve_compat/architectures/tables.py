"""The findings as rows of text, for a terminal and for the docs."""

from fixserve_compat.architectures.findings import Finding, Scene, Survey
from fixserve_compat.render import markdown_table, markdown_text

HEADERS = ("model", "state", "bare", "under fixserve")
SCENE_HEADERS = ("scene", "bare", "under fixserve")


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


def summary(survey: Survey) -> str:
    bare = sum(bool(each.bare.faults) for each in survey.findings)
    patched = sum(bool(each.patched.faults) for each in survey.findings)
    worse = sum(bool(each.worse_than_bare) for each in survey.findings)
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
        if survey.unchecked:
            reasons = ([markdown_text(cell) for cell in item] for item in survey.unchecked.items())
            parts.append(markdown_table(("not checked", "why"), reasons))
    return "\n\n".join(parts) + "\n"
