"""Writes a report as Markdown, or as one HTML page that needs nothing else."""

from collections.abc import Iterable, Sequence

import jinja2

from fixserve_compat.matrix.results import Report

_ESCAPES = str.maketrans({"\n": " "} | {char: f"\\{char}" for char in "\\|<>*`[]"})


def markdown_text(text: str) -> str:
    """Escape a text, and put it on one line."""
    return text.translate(_ESCAPES)


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (headers, ["---"] * len(headers), *rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def as_markdown(report: Report) -> str:
    parts = [
        markdown_table(
            [markdown_text(header) for header in (server, *versions)],
            ([f"`{fix}`", *(cell.verdict for cell in cells)] for fix, cells in rows.items()),
        )
        for server, (versions, rows) in report.grids().items()
    ]
    if report.problems:
        parts.append("\n".join(f"- {markdown_text(problem)}" for problem in report.problems))
    return "\n\n".join(parts) + "\n"


def as_html(report: Report) -> str:
    loader = jinja2.PackageLoader("fixserve_compat.matrix", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return templates.get_template("report.html").render(report=report)
