"""`fixserve status`."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from fixserve import FixserveError
from fixserve.errors import printable, readable_size
from fixserve.journal.remote import fetch_status
from fixserve_cli.context import json_option
from fixserve_cli.tables import print_json, print_table

Report = dict[str, Any]
_RECENT_REQUESTS = 10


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
        _show_fixes(server, with_idle_fixes=with_idle_fixes)
    for line in (*_request_lines(report["requests"]), "", *_total_lines(report)):
        click.echo(printable(line))


def _show_fixes(server: Report, *, with_idle_fixes: bool) -> None:
    title = f"{server['name']} {server['version']}"
    fixes = [fix for fix in server["fixes"] if with_idle_fixes or _is_notable(fix)]
    if not fixes:
        click.echo(printable(title))
        return
    rows = ((fix["id"], fix["state"], _counts(fix["events"]) or fix["reason"]) for fix in fixes)
    print_table(title, ("fix", "state", "activity"), rows)
    for fix in fixes:
        if fix["note"]:
            click.echo(printable(f"{fix['id']}: {fix['note']}"))


def _is_notable(fix: Report) -> bool:
    return bool(fix["events"] or fix["note"] or fix["state"] == "skipped")


def _total_lines(report: Report) -> Iterator[str]:
    if child := report.get("child"):  # only a gateway has one
        yield f"server: {child['state']}, {child['restarts']} restarts"
    yield f"prompt tokens: {_counts(report['prompt_tokens'])}"
    if sampling := report.get("sampling"):  # it is known once a model has been loaded
        values = (f"{name} {each['value']} ({each['source']})" for name, each in sampling.items())
        yield printable(f"default sampling: {', '.join(values)}")
    for kind in ("memory", "disk"):
        if sizes := report[f"{kind}_bytes"]:
            yield f"{kind}: {readable_size(sizes['held'])} of {readable_size(sizes['budget'])}"
    if sizes := report["checkpoint_bytes"]:  # scripts may read this line
        yield f"checkpoint bytes: {_counts(sizes)}"


def _request_lines(requests: Report) -> Iterator[str]:
    """Yield the lines of the recent requests, the latest last, and then of those that run."""
    for request in reversed(requests["recent"][:_RECENT_REQUESTS]):
        yield f"{_heading(request)}  {_ending(request['status'])} {_time(request['seconds'])}"
        if figures := ", ".join(_figures(request)):
            yield f"    {figures}"
        if request["miss"]:
            yield f"    cache miss: {request['miss']['cause']}"
    for request in requests["running"]:
        progress = ""
        if request["state"] == "reading" and request["prompt_tokens"]:
            progress = f", {request['read_tokens'] or 0:,} of {request['prompt_tokens']:,} tokens"
        yield f"{_heading(request)}  {request['state']} for {_time(request['seconds'])}{progress}"


def _ending(http_status: int | None) -> str:
    if http_status is None:
        return "its client left after"
    return "took" if http_status == 200 else f"error {http_status} after"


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
