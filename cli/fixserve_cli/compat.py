"""`fixserve compat`."""

import os
from pathlib import Path

import click

from fixserve.errors import printable
from fixserve_cli.architectures import (
    check_architectures,
    check_own_model,
    print_progress,
    report_surveys,
)
from fixserve_cli.context import Invocation, json_option, pass_invocation, python_option
from fixserve_cli.files import report_option, write_report
from fixserve_cli.tables import print_json, print_table, progress_bar
from fixserve_compat.architectures.own_model import own_model
from fixserve_compat.architectures.plan import newest_columns
from fixserve_compat.matrix.plan import make_plan
from fixserve_compat.matrix.render import as_html, as_markdown
from fixserve_compat.matrix.results import Report
from fixserve_compat.matrix.run import run_matrix


@click.command()
@click.option("--server", "servers", multiple=True, metavar="NAME", help="Only this server.")
@click.option("--version", "versions", multiple=True, metavar="GLOB", help="Only these releases.")
@click.option("--fix", "fixes", multiple=True, metavar="GLOB", help="Only these fixes.")
@click.option("--latest", is_flag=True, help="Run on the newest release in the package index.")
@click.option(
    "--architectures",
    is_flag=True,
    help="Check tiny models of all architectures, or of those that match NAMES, against cold runs.",
)
@click.option(
    "--model",
    metavar="PATH",
    help="Check your own model's answers, then show its speed, cache hits and memory, bare and "
    "under fixserve. PATH is an MLX folder, a Hugging Face repository or a GGUF file.",
)
@click.argument("names", nargs=-1)
@python_option
@click.option("--binary", metavar="PATH", help="Run on this llama-server.")
@click.option(
    "--jobs",
    type=click.IntRange(1),
    default=min((os.cpu_count() or 1) + 1, 8),  # one more, since cases also wait
    help="Cases to run at once.",
)
@json_option
@report_option("--markdown", "Also write a Markdown table.")
@report_option("--html", "Also write a page of all evidence.")
@pass_invocation
def compat(
    invocation: Invocation,
    servers: tuple[str, ...],
    versions: tuple[str, ...],
    fixes: tuple[str, ...],
    latest: bool,
    architectures: bool,
    model: str | None,
    names: tuple[str, ...],
    python: str | None,
    binary: str | None,
    jobs: int,
    as_json: bool,
    markdown: Path | None,
    html: Path | None,
) -> None:
    """Prove each fix on real installs of each upstream release.

    With --model, check a model of your own on this machine instead. Stop other servers first, as
    it loads the model. Only wrong or failed answers give exit status 1, and speed never does.
    """
    if names and not architectures:
        raise click.UsageError(f"Got the extra argument {names[0]!r}. Add --architectures.")
    checks_models = architectures or model is not None
    if (checks_models and (fixes or html)) or (architectures and model):
        raise click.UsageError(
            "--architectures and --model go without each other, --fix and --html."
        )
    own_python = invocation.chosen_python(python)
    binary = binary or invocation.binary
    are_servers_named = bool(servers)
    found = None if model is None else own_model(model, print_progress)
    if found:
        if set(servers) - set(found.able):
            raise click.UsageError(f"This model needs --server {' or '.join(found.able)}.")
        servers = servers or (found.able if own_python or binary else found.usual)
    plan = make_plan(
        invocation.registry,
        servers=servers,
        versions=versions,
        fixes=fixes,
        latest=latest,
        python=own_python,
        binary=binary,
    )
    if architectures or found:
        columns = plan.columns if versions else newest_columns(plan)
        if found:
            surveys = check_own_model(
                plan, columns, found.model, are_servers_named=are_servers_named
            )
        else:
            surveys = check_architectures(plan, columns, names, jobs)
        report_surveys(surveys, as_json=as_json, markdown=markdown)
        return
    with progress_bar(sum(len(column.cases) for column in plan.columns)) as progress:
        report = run_matrix(plan, jobs=jobs, progress=progress)
    if as_json:
        print_json(report.as_json())
    else:
        _print_report(report)
    write_report(markdown, lambda: as_markdown(report))
    write_report(html, lambda: as_html(report))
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
