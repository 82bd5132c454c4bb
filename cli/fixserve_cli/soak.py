"""`fixserve soak`."""

import click

from fixserve.errors import printable
from fixserve_cli.context import Invocation, json_option, pass_invocation
from fixserve_cli.tables import print_json, print_table, progress_bar
from fixserve_compat.differential.run import compare
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.matrix.plan import Column, make_plan
from fixserve_compat.soak import run
from fixserve_compat.soak.subjects import SOAKED


@click.command()
@click.option(
    "--server",
    "servers",
    multiple=True,
    type=click.Choice(list(SOAKED)),
    help="Only this server. llama-router is llama-server with two models.",
)
@click.option("--version", metavar="RELEASE", help="This release in place of the newest.")
@click.option("--requests", type=click.IntRange(1), help="10,000, or 3,000 with --differential.")
@click.option("--clients", type=click.IntRange(1, 64), default=8, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--patched-only", is_flag=True, help="Leave out the unpatched run.")
@click.option(
    "--differential",
    is_flag=True,
    help="Send each request to the bare and the patched server, and compare the answers.",
)
@json_option
@pass_invocation
def soak(
    invocation: Invocation,
    /,
    servers: tuple[str, ...],
    version: str | None,
    patched_only: bool,
    differential: bool,
    requests: int | None,
    as_json: bool,
    **load: int,
) -> None:
    """Start each server, patched and not, and drive long, seeded traffic at it."""
    chosen = {name: SOAKED[name].server or name for name in servers or SOAKED}
    plan = make_plan(
        invocation.registry,
        servers=list(chosen.values()),
        versions=[version] if version else [],
    )
    newest = {column.server.name: column for column in plan.columns}
    if differential:
        if patched_only:
            raise click.UsageError("--differential needs both sides. Leave out --patched-only.")
        _compare(invocation, list(newest.values()), requests or 3000, load["seed"], as_json)
        return
    load["requests"] = requests or 10_000
    sides = [True] if patched_only else [True, False]
    outcomes = []
    columns = {name: newest[server] for name, server in chosen.items() if server in newest}
    with progress_bar(len(columns) * len(sides) * load["requests"]) as progress:
        for name, column in columns.items():
            progress(f"preparing {name} {column.version}", 0)
            with Testbed(column.build(), invocation.registry, fresh_gateways=True) as testbed:
                for patched in sides:
                    outcomes.append(
                        run.soak(SOAKED[name], testbed, patched=patched, progress=progress, **load)
                    )
    if as_json:
        print_json([outcome.as_json() for outcome in outcomes])
    else:
        headers = ("server", "", "answers checked", *run.FAULTS, "memory", "second half")
        print_table(f"{load['requests']} requests each", headers, map(_row, outcomes))
        for outcome in outcomes:
            if outcome.patched:
                for example in outcome.examples:
                    click.echo(printable(example))
    if not all(outcome.passed for outcome in outcomes if outcome.patched):
        raise SystemExit(1)


def _compare(
    invocation: Invocation, columns: list[Column], requests: int, seed: int, as_json: bool
) -> None:
    tallies = []
    with progress_bar(len(columns) * requests) as progress:
        for column in columns:
            progress(f"preparing {column.server.name} {column.version}", 0)
            with Testbed(column.build(), invocation.registry) as testbed:
                tallies.append(compare(testbed, requests=requests, seed=seed, progress=progress))
    if as_json:
        print_json([tally.as_json() for tally in tallies])
    else:
        rows = (
            [
                f"{tally.server} {tally.version}",
                f"{tally.same} ({tally.served} served)",
                ", ".join(f"{count} {fix}" for fix, count in tally.claimed.most_common()),
                str(tally.unclaimed),
            ]
            for tally in tallies
        )
        title = f"{requests} requests each, and one for every other route"
        print_table(title, ("server", "same", "claimed", "unclaimed"), rows)
        for tally in tallies:
            for example in tally.examples:
                click.echo("\n".join(map(printable, example.splitlines())))
    if any(tally.unclaimed for tally in tallies):
        raise SystemExit(1)


def _row(outcome: run.Outcome) -> list[str]:
    return [
        f"{outcome.server} {outcome.version}",
        "patched" if outcome.patched else "unpatched",
        *map(str, (outcome.checked, *outcome.faults.values())),
        f"{outcome.megabytes:.0f} MB",
        "-" if outcome.growth is None else f"{outcome.growth - 1:+.1%}",
    ]
