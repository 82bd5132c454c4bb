"""Writes the generated parts of the docs: `python -m fixserve_compat.matrix.docs REPORT.json...`.

A report is what `fixserve compat --json` prints, with or without `--architectures`.
"""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from fixserve.host.registry import Registry
from fixserve_compat.architectures import findings, tables
from fixserve_compat.matrix.render import as_markdown, markdown_table, markdown_text
from fixserve_compat.matrix.results import Cell, Report

PAGE = Path("docs", "fixes.md")
# The run that the page's table shows, without its evidence.
SAVED_RUN = Path("docs", "matrix.json")
ARCHITECTURES = Path("docs", "architecture-results.md")


def fix_list(registry: Registry) -> str:
    """Return a Markdown table of every fix, with its symptom and remedy."""
    rows = (
        [
            f"`{fix.id}`",
            f"`{fix.affects}`" if fix.affects else "all",
            markdown_text(fix.symptom) + "".join(f" [↗]({link})" for link in fix.links),
            markdown_text(fix.remedy),
        ]
        for fix in registry.fixes.values()
    )
    return markdown_table(("fix", "releases", "symptom", "remedy"), rows) + "\n"


def with_part(page: str, name: str, text: str) -> str:
    """Return the page with `text` in place of its generated part of that name."""
    before, _, after = re.split(f"<!-- /?generated: {name} -->\n", page)
    return f"{before}<!-- generated: {name} -->\n{text}<!-- /generated: {name} -->\n{after}"


def updated(page: str, registry: Registry, report: Report) -> str:
    """Return the page of fixes with both of its generated tables renewed."""
    page = with_part(page, "fixes", fix_list(registry))
    return with_part(page, "matrix", as_markdown(report))


def read_report(saved: dict[str, Any]) -> Report:
    """Read a saved report, without its evidence."""
    cells = [Cell(**(cell | {"cases": []})) for cell in saved["cells"]]
    return Report(saved["fixserve"], saved["platform"], cells, saved["notes"])


def _save(report: Report) -> None:
    """Write a cell on each line, so that a diff shows which have changed."""
    cells = [replace(cell, reason=cell.reason if cell.problem else "") for cell in report.cells]
    text = json.dumps(replace(report, cells=cells).as_json()).replace(' {"fix"', '\n{"fix"')
    SAVED_RUN.write_text(f"{text}\n", encoding="utf-8")


def main(*reports: str) -> None:
    surveys = []
    for saved in (json.loads(Path(name).read_text(encoding="utf-8")) for name in reports):
        if "surveys" in saved:
            surveys += findings.from_json(saved)
            continue
        report = read_report(saved)
        _save(report)
        page = updated(PAGE.read_text(encoding="utf-8"), Registry.installed(), report)
        PAGE.write_text(page, encoding="utf-8")
    if surveys:
        page = with_part(
            ARCHITECTURES.read_text(encoding="utf-8"), "results", tables.as_markdown(surveys)
        )
        ARCHITECTURES.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
