"""`fixserve soak`."""

import click

from fixserve_cli.context import Invocation, json_option, pass_invocation
from fixserve_cli.tables import print_json, print_table, printable, progress_bar
from fixserve_compat.plan import make_plan
from fixserve_compat.soak import run
from fixserve_compat.soak.subjects import SUBJECTS
from fixserve_compat.testbed import Testbed


@click.command()
@click.option(
    "--server",
    "servers",
    multiple=True,
    type=click.Choice(list(SUBJECTS)),
    help="Only this server.",
)
@click.option("--version", metavar="RELEASE", help="This release in place of the newest.")
@click.option("--requests", type=click.IntRange(1), default=10_000, show_default=True)
@click.option("--clients", type=click.IntRange(1, 64), default=8, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--patched-only", is_flag=True, help="Leave out the unpatched run.")
@json_option
@pass_invocation
def soak(
    invocation: Invocation,
    /,
    servers: tuple[str, ...],
    version: str | None,
    patched_only: bool,
    as_json: bool,
    **load: int,
) -> None:
    """Start each server, patched and not, and drive long, seeded traffic at it."""
    plan = make_plan(
        invocation.registry,
        servers=servers or list(SUBJECTS),
        versions=[version] if version else [],
    )
    newest = {column.server.name: column for column in plan.columns}
    sides, outcomes = [True] if patched_only else [True, False], []
    with progress_bar(len(newest) * len(sides) * load["requests"]) as progress:
        for name, column in newest.items():
            progress(f"installing {name} {column.version}", 0)
            with Testbed(column.build(), invocation.registry) as testbed:
                for patched in sides:
                    outcomes.append(
                        run.soak(
                            SUBJECTS[name], testbed, patched=patched, progress=progress, **load
                        )
                    )
    if as_json:
        print_json([outcome.as_json() for outcome in outcomes])
    else:
        headers = ("server", "", "answers checked", *run.FAULTS, "memory", "second half")
        print_table(f"{load['requests']} requests each", headers, map(_row, outcomes))
        for example in (e for outcome in outcomes if outcome.patched for e in outcome.examples):
            click.echo(printable(example))
    if not all(outcome.passed for outcome in outcomes if outcome.patched):
        raise SystemExit(1)


def _row(outcome: run.Outcome) -> list[str]:
    return [
        f"{outcome.server} {outcome.version}",
        "patched" if outcome.patched else "unpatched",
        *map(str, (outcome.checked, *outcome.faults.values())),
        f"{outcome.megabytes:.0f} MB",
        "-" if outcome.growth is None else f"{outcome.growth - 1:+.1%}",
    ]
