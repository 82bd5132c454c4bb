"""`fixserve status`."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from fixserve import FixserveError
from fixserve.errors import readable_size
from fixserve.journal.remote import fetch_status
from fixserve_cli.context import json_option
from fixserve_cli.tables import print_json, print_table, printable

Report = dict[str, Any]
_RECENT = 10
_SIZES = {"memory": "memory", "disk": "disk"}


@click.command()
@click.argument("url", default="http://127.0.0.1:8080")
@click.option("--api-key", metavar="KEY", help="The server's own API key, if it has one.")
@click.option("--watch", is_flag=True, help="Show it anew each second, until Ctrl-C.")
@json_option
def status(url: str, api_key: str | None, watch: bool, as_json: bool) -> None:
    """Show a running server's health, its requests and their cache misses, and its fixes."""
    report = fetch_status(url, api_key)
    if not watch:
        _show(report, as_json=as_json, with_idle_fixes=True)
        return
    with suppress(KeyboardInterrupt):
        while True:
            try:
                report = fetch_status(url, api_key)
                click.clear()
                _show(report, as_json=as_json, with_idle_fixes=False)
            except FixserveError as error:  # it may be back
                click.echo(printable(str(error)), err=True)
            time.sleep(1)


def _show(report: Report, *, as_json: bool, with_idle_fixes: bool) -> None:
    if as_json:
        print_json(report)
        return
    for server in report["servers"]:
        fixes = [f for f in server["fixes"] if with_idle_fixes or _is_notable(f)]
        rows = ((f["id"], f["state"], _counts(f["events"]) or f["reason"]) for f in fixes)
        title = f"{server['name']} {server['version']}"
        if fixes:
            print_table(title, ("fix", "state", "activity"), rows)
        else:
            click.echo(printable(title))
        for fix in (fix for fix in fixes if fix.get("note")):
            click.echo(printable(f"{fix['id']}: {fix['note']}"))
    for line in (*_requests(report.get("requests", {})), *_totals(report)):
        click.echo(printable(line))


def _is_notable(fix: Report) -> bool:
    return bool(fix["events"] or fix.get("note") or fix["state"] == "skipped")


def _totals(report: Report) -> Iterator[str]:
    if child := report.get("child"):
        yield f"server: {child.get('state', 'ready')}, {child['restarts']} restarts"
    yield f"prompt tokens: {_counts(report['prompt_tokens'])}"
    for kind, name in _SIZES.items():
        if sizes := report.get(f"{kind}_bytes"):
            yield f"{name}: {readable_size(sizes['held'])} of {readable_size(sizes['budget'])}"
    if sizes := report.get("checkpoint_bytes"):  # scripts may read this line
        yield f"checkpoint bytes: {_counts(sizes)}"


def _requests(requests: Report) -> Iterator[str]:
    """The latest last."""
    for request in requests.get("recent", [])[:_RECENT][::-1]:
        ending = {200: "took", None: "its client left after"}
        how = ending.get(request["status"], f"error {request['status']} after")
        yield f"{_heading(request)}  {how} {_time(request['seconds'])}"
        if figures := ", ".join(_figures(request)):
            yield f"    {figures}"
        if request["miss"]:
            yield f"    cache miss: {request['miss']['cause']}"
    for request in requests.get("running", ()):
        progress = ""
        if request["state"] == "reading" and request["prompt_tokens"]:
            progress = f", {request['read_tokens'] or 0:,} of {request['prompt_tokens']:,} tokens"
        yield f"{_heading(request)}  {request['state']} for {_time(request['seconds'])}{progress}"
    yield ""


def _heading(request: Report) -> str:
    moment = time.strftime("%H:%M:%S", time.localtime(request["time"]))
    return f"{moment}  {request['api']}  {request['model']}".rstrip()


def _figures(request: Report) -> Iterator[str]:
    if request["reused_tokens"] is not None:
        source = f" from {request['source']}" if request["source"] else ""
        yield f"{request['reused_tokens']:,} reused{source}"
        yield f"{request['computed_tokens']:,} computed"
        yield f"queued {_time(request['queued_seconds'])}"
    if request["first_token_seconds"]:
        yield f"first token {_time(request['first_token_seconds'])}"
    if request["tokens_per_second"]:
        yield f"{request['tokens_per_second']:,.0f} tokens/s"
    yield from (fix.partition(".")[2] for fix in request["fixes"])


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
