"""`fixserve doctor`."""

from pathlib import Path

import click

from fixserve.errors import printable
from fixserve.journal.remote import base_url, is_loopback
from fixserve_cli.context import Invocation, api_key_option, json_option, pass_invocation
from fixserve_cli.files import report_option, write_report
from fixserve_cli.tables import print_json, progress_bar
from fixserve_compat.doctor.examine import examine, probes
from fixserve_compat.doctor.findings import Diagnosis
from fixserve_compat.doctor.server_probe import ServerProbe

_COLOURS = {"sound": "green", "fault": "red", "cannot tell": "yellow"}


@click.command()
@click.argument("url")
@api_key_option
@click.option("--model", metavar="NAME", help="The model to ask for. By default, the loaded one.")
@click.option("--destructive", is_flag=True, help="Also send requests that may end the server.")
@json_option
@report_option("--markdown", "Also write a report for an upstream bug.")
@pass_invocation
def doctor(
    invocation: Invocation,
    url: str,
    api_key: str | None,
    model: str | None,
    destructive: bool,
    as_json: bool,
    markdown: Path | None,
) -> None:
    """Examine any OpenAI-compatible server for the faults that fixserve cures."""
    if is_loopback(base_url(url)):  # any other server may be a stranger's
        api_key = invocation.api_key(api_key)
    probe = ServerProbe(url, api_key, model)
    chosen = probes(destructive=destructive)
    with progress_bar(len(chosen)) as progress:
        diagnosis = examine(probe, invocation.registry, chosen, progress)
    if as_json:
        print_json(diagnosis.as_json())
    else:
        _print(diagnosis)
    write_report(markdown, diagnosis.as_markdown)
    if diagnosis.faults:
        raise SystemExit(1)


def _print(diagnosis: Diagnosis) -> None:
    click.secho(printable(f"{diagnosis.title}, model {diagnosis.model}"), bold=True)
    for answer in diagnosis.answers:
        verdict = click.style(f"{answer.verdict:<11}", fg=_COLOURS[answer.verdict])
        click.echo(f"\n{verdict}  {answer.question}")
        cure = [f"cured by {answer.fix}: {answer.command}"] if answer.fix else []
        for line in (*answer.evidence, *cure):
            click.echo(" " * 13 + printable(line))
