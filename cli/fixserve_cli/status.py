"""`fixserve status`."""

import click

from fixserve.status.remote import fetch_status
from fixserve_cli.context import json_option
from fixserve_cli.tables import print_json, print_table, printable


@click.command()
@click.argument("url", default="http://127.0.0.1:8080")
@click.option("--api-key", metavar="KEY", help="The server's own API key, if it has one.")
@json_option
def status(url: str, api_key: str | None, as_json: bool) -> None:
    """Show a running server's fixes, how often each acted, and its reuse of prompts."""
    report = fetch_status(url, api_key)
    if as_json:
        print_json(report)
        return
    for server in report["servers"]:
        rows = (
            (fix["id"], fix["state"], _counts(fix["events"]) or fix["reason"])
            for fix in server["fixes"]
        )
        print_table(f"{server['name']} {server['version']}", ("fix", "state", "activity"), rows)
        for fix in (fix for fix in server["fixes"] if fix.get("note")):
            click.echo(printable(f"{fix['id']}: {fix['note']}"))
    click.echo(printable(f"prompt tokens: {_counts(report['prompt_tokens'])}"))
    for kind in ("memory", "checkpoint", "disk"):
        if sizes := report.get(f"{kind}_bytes"):
            click.echo(printable(f"{kind} bytes: {_counts(sizes)}"))


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
