"""Writes the generated parts of the docs: `python -m fixserve_compat.docs MATRIX.json`."""

import json
import re
import sys
from pathlib import Path

from fixserve.registry import Registry
from fixserve_compat.render import as_markdown, markdown_table, markdown_text
from fixserve_compat.results import Cell, Report

PAGE = Path("docs", "fixes.md")


def fix_list(registry: Registry) -> str:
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


def updated(page: str, registry: Registry, report: Report) -> str:
    for name, text in (("fixes", fix_list(registry)), ("matrix", as_markdown(report))):
        before, _, after = re.split(f"<!-- /?generated: {name} -->\n", page)
        page = f"{before}<!-- generated: {name} -->\n{text}<!-- /generated: {name} -->\n{after}"
    return page


def main(matrix: str) -> None:
    saved = json.loads(Path(matrix).read_text(encoding="utf-8"))
    cells = [Cell(**(cell | {"cases": []})) for cell in saved["cells"]]
    report = Report(saved["fixserve"], saved["platform"], cells, saved["notes"])
    page = updated(PAGE.read_text(encoding="utf-8"), Registry.installed(), report)
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
