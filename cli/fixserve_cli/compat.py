"""`fixserve compat`."""

import os
from pathlib import Path

import click

from fixserve import FixserveError
from fixserve_cli.context import Invocation, json_option, pass_invocation, python_option
from fixserve_cli.tables import print_json, print_table, printable, progress_bar
from fixserve_compat.matrix import run_matrix
from fixserve_compat.plan import make_plan
from fixserve_compat.render import as_html, as_markdown
from fixserve_compat.results import Report


def _writable(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    """Refuse a bad path now, not after the run."""
    if path is not None and not os.access(path.absolute().parent, os.W_OK):
        raise click.BadParameter(f"cannot write in {path.parent}; create that folder first")
    return path


_file = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command()
@click.option("--server", "servers", multiple=True, metavar="NAME", help="Only this server.")
@click.option("--version", "versions", multiple=True, metavar="GLOB", help="Only these releases.")
@click.option("--fix", "fixes", multiple=True, metavar="GLOB", help="Only these fixes.")
@click.option("--latest", is_flag=True, help="Run on the newest release in the package index.")
@python_option
@click.option("--binary", metavar="PATH", help="Run on this llama-server.")
@click.option(
    "--jobs",
    type=click.IntRange(1),
    default=min((os.cpu_count() or 1) + 1, 8),  # one more, since cases also wait
    help="Cases to run at once.",
)
@json_option
@click.option("--markdown", type=_file, callback=_writable, help="Also write a Markdown table.")
@click.option("--html", type=_file, callback=_writable, help="Also write a page of all evidence.")
@pass_invocation
def compat(
    invocation: Invocation,
    servers: tuple[str, ...],
    versions: tuple[str, ...],
    fixes: tuple[str, ...],
    latest: bool,
    python: str | None,
    binary: str | None,
    jobs: int,
    as_json: bool,
    markdown: Path | None,
    html: Path | None,
) -> None:
    """Prove each fix on real installs of each upstream release."""
    own = invocation.python(python) if python or invocation.python_option else None
    plan = make_plan(
        invocation.registry,
        servers=servers,
        versions=versions,
        fixes=fixes,
        latest=latest,
        python=own,
        binary=binary or invocation.binary,
    )
    with progress_bar(sum(len(column.cases) for column in plan.columns)) as progress:
        report = run_matrix(plan, jobs=jobs, progress=progress)
    if as_json:
        print_json(report.as_json())
    else:
        _print_report(report)
    for path, render in ((markdown, as_markdown), (html, as_html)):
        if path is not None:
            try:
                path.write_text(render(report), encoding="utf-8", errors="backslashreplace")
            except OSError as error:
                raise FixserveError(f"Cannot write {path}: {error.strerror}.") from None
    if report.problems:
        raise SystemExit(1)


def _print_report(report: Report) -> None:
    for server, (versions, rows) in report.grids().items():
        table = ([fix, *(cell.verdict for cell in cells)] for fix, cells in rows.items())
        print_table(server, ("fix", *versions), table)
    for problem in report.problems:
        click.echo("\n".join(map(printable, problem.splitlines())))
    if report.problems:
        click.echo("--html FILE or --json shows the evidence.")
