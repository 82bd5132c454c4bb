"""`fixserve compat --architectures` and `--model`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import click

from fixserve_cli.files import write_report
from fixserve_cli.tables import print_json, print_table, printable, progress_bar
from fixserve_compat.architectures import findings, tables
from fixserve_compat.architectures.check import survey
from fixserve_compat.architectures.findings import Survey
from fixserve_compat.architectures.plan import prepare
from fixserve_compat.architectures.subject import Model
from fixserve_compat.plan import Column, Plan


def check_architectures(
    plan: Plan,
    columns: list[Column],
    choice: Sequence[str] | Model,
    *,
    jobs: int,
    as_json: bool,
    markdown: Path | None,
) -> None:
    with ExitStack() as stack:
        work = prepare(plan, columns, stack, choice, lambda text: click.echo(text, err=True))
        with progress_bar(sum(len(recipes) for _, recipes in work)) as progress:
            surveys = [survey(*each, jobs, lambda name: progress(name, 1)) for each in work]
    if as_json:
        print_json(findings.as_json(surveys))
    else:
        for each in surveys:
            _print_survey(each, by_scene=isinstance(choice, Model))
    write_report(markdown, lambda: tables.as_markdown(surveys))
    if any(each.problems for each in surveys):
        raise SystemExit(1)


def _print_survey(found: Survey, *, by_scene: bool) -> None:
    title, lines = f"{found.server} {found.version}", []
    for finding in found.findings if by_scene else ():
        print_table(f"{finding.model} on {title}", tables.SCENE_HEADERS, tables.scene_rows(finding))
        limit = max(finding.rounding, findings.EXACT)
        lines.append(f"Rounding explains a gap of up to {limit:.2g} in this model.")
    print_table(title, tables.HEADERS, tables.rows(found))
    lines += (f"Not checked: {name}: {why}" for name, why in found.unchecked.items())
    for line in (*lines, *found.problems, tables.summary(found), ""):
        click.echo(printable(line))
