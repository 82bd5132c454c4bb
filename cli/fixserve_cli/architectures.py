"""`fixserve compat --architectures` and `--model`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click

from fixserve.errors import printable
from fixserve_cli.files import write_report
from fixserve_cli.tables import print_json, print_table, progress_bar
from fixserve_compat.architectures import findings, tables
from fixserve_compat.architectures.check import STEPS_FOR_AN_OWN_MODEL, survey, survey_own_model
from fixserve_compat.architectures.findings import Survey
from fixserve_compat.architectures.plan import testbeds_of, work_for
from fixserve_compat.architectures.subject import Model
from fixserve_compat.matrix.plan import Column, Plan


def print_progress(text: str) -> None:
    """Print a line of progress on standard error."""
    click.echo(printable(text), err=True)


def check_architectures(
    plan: Plan, columns: list[Column], patterns: Sequence[str], jobs: int
) -> list[Survey]:
    with ExitStack() as stack:
        work = work_for(testbeds_of(plan, columns, stack, print_progress), patterns)
        with progress_bar(sum(len(recipes) for _, recipes in work)) as progress:
            return [survey(*each, jobs, lambda name: progress(name, 1)) for each in work]


def check_own_model(
    plan: Plan, columns: list[Column], model: Model, *, are_servers_named: bool
) -> list[Survey]:
    with ExitStack() as stack:
        testbeds = testbeds_of(plan, columns, stack, print_progress)
        with progress_bar(len(testbeds) * STEPS_FOR_AN_OWN_MODEL) as progress:
            surveys = [survey_own_model(testbed, model, progress) for testbed in testbeds]
    if are_servers_named or not any(each.findings for each in surveys):
        return surveys
    return [replace(each, is_optional=not each.findings) for each in surveys]


def report_surveys(surveys: list[Survey], *, as_json: bool, markdown: Path | None) -> None:
    """Print and save the findings. Only the answers decide the exit status."""
    if as_json:
        print_json(findings.as_json(surveys))
    else:
        for each in surveys:
            _print_survey(each)
    write_report(markdown, lambda: tables.as_markdown(surveys))
    if any(each.problems for each in surveys):
        raise SystemExit(1)


def _print_survey(found: Survey) -> None:
    title = f"{found.server} {found.version}"
    lines = []
    if found.session:
        for finding in found.findings:
            heading = f"{finding.model} on {title}"
            print_table(heading, tables.SCENE_HEADERS, tables.scene_rows(finding))
            limit = max(finding.rounding, findings.EXACT)
            lines.append(f"Rounding explains a gap of up to {limit:.2g} in this model.")
    print_table(title, tables.HEADERS, tables.rows(found))
    lines += [f"Not checked: {name}: {why}" for name, why in found.unchecked.items()]
    for line in (*lines, *found.problems, tables.summary(found), ""):
        click.echo(printable(line))
    if found.session:
        rows = tables.session_rows(found.session)
        print_table(f"Speed and cache hits on {title}", tables.SESSION_HEADERS, rows)
        for line in (*tables.session_notes(found.session), ""):
            click.echo(printable(line))
