"""`fixserve status`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import click

from fixserve import FixserveError
from fixserve.errors import printable, readable_size
from fixserve.host.settings import DEFAULT_MODEL
from fixserve.journal.remote import DEFAULT_URL, fetch_status
from fixserve_cli.context import Invocation, api_key_option, json_option, pass_invocation
from fixserve_cli.tables import print_json, print_table

Report = dict[str, Any]
_RECENT_REQUESTS = 10
_CHARTED_REQUESTS = 60
_BARS = "▁▂▃▄▅▆▇█"


@click.command()
@click.argument("url", default=DEFAULT_URL)
@api_key_option
@click.option("--watch", is_flag=True, help="Show it anew each second, until Ctrl-C.")
@json_option
@pass_invocation
def status(
    invocation: Invocation, url: str, api_key: str | None, watch: bool, as_json: bool
) -> None:
    """Show a running server's health, its requests and their cache misses, and its fixes."""
    api_key = invocation.api_key(api_key)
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
    rows = (
        (fix["id"], fix["state"], _counts(fix["events"]) or fix["reason"], fix["symptom"])
        for fix in fixes
    )
    print_table(title, ("fix", "state", "activity", "without it"), rows)
    for fix in fixes:
        if fix["note"]:
            click.echo(printable(f"{fix['id']}: {fix['note']}"))
        for action, detail in fix["latest"].items():
            if detail != fix["note"]:
                click.echo(printable(f"{fix['id']} last {action}: {detail}"))
    click.echo()


def _is_notable(fix: Report) -> bool:
    return bool(fix["events"] or fix["note"] or fix["state"] == "skipped")


def _total_lines(report: Report) -> Iterator[str]:
    yield f"model: {_model(report['model'])}"
    if child := report.get("child"):  # only a gateway has one
        yield f"server: {child['state']}, {child['restarts']} restarts"
        for restart in reversed(child["latest_restarts"][:_RECENT_REQUESTS]):
            yield f"    {_clock(restart['time'])}  {restart['cause']}"
    yield f"prompt tokens: {_counts(report['prompt_tokens'])}"
    yield f"saved by fixserve: {_savings(report['saved'])}"
    if chart := _chart(report["requests"]["recent"]):
        yield f"time for each request: {chart}"
    if sampling := report.get("sampling"):  # it is known once a model has been loaded
        values = (f"{name} {each['value']} ({each['source']})" for name, each in sampling.items())
        yield printable(f"default sampling: {', '.join(values)}")
    for kind in ("memory", "disk"):
        if sizes := report[f"{kind}_bytes"]:
            yield f"{kind}: {readable_size(sizes['held'])} of {readable_size(sizes['budget'])}"
    if sizes := report["checkpoint_bytes"]:  # scripts may read this line
        yield f"checkpoint bytes: {_counts(sizes)}"


def _model(model: Report | None) -> str:
    if model is None:
        return "none is loaded"
    context = model["context_length"]
    return f"{model['id']}, with a context of {context:,} tokens" if context else model["id"]


def _savings(saved: Report) -> str:
    if not saved["tokens"]:
        return "nothing yet"
    seconds = "" if saved["seconds"] is None else f", about {_time(saved['seconds'])}"
    sources = ", ".join(f"{source} {count:,}" for source, count in saved["by_source"].items())
    return f"{saved['tokens']:,} tokens{seconds} ({sources})"


def _chart(recent: Sequence[Report]) -> str:
    """Return a bar for each recent request, the newest last."""
    seconds = [request["seconds"] for request in recent if request["seconds"]][:_CHARTED_REQUESTS]
    if not seconds:
        return ""
    longest = max(seconds)
    bars = (_BARS[round(each / longest * (len(_BARS) - 1))] for each in reversed(seconds))
    return f"{''.join(bars)}  up to {_time(longest)}"


def _request_lines(requests: Report) -> Iterator[str]:
    """Yield the lines of the recent requests, the latest last, and then of those that run."""
    for request in reversed(requests["recent"][:_RECENT_REQUESTS]):
        yield f"{_heading(request)}  {_ending(request)}"
        yield from (f"    {line}" for line in _details(request))
    for request in requests["running"]:
        progress = ""
        if request["state"] == "reading" and request["prompt_tokens"]:
            progress = f", {request['read_tokens'] or 0:,} of {request['prompt_tokens']:,} tokens"
        yield f"{_heading(request)}  {request['state']} for {_time(request['seconds'])}{progress}"


def _details(request: Report) -> Iterator[str]:
    if figures := ", ".join(_figures(request)):
        yield figures
    for cause in dict.fromkeys(request["retried_after"]):
        yield f"sent again, as {cause}"
    if error := request["error"]:
        yield f"{error['code']}: {error['reason']}"
    if (miss := request["miss"]) and miss["kind"] != "new":
        yield f"cache miss: {miss['cause']}"
        yield miss["remedy"]


def _ending(request: Report) -> str:
    http_status = request["status"]
    seconds = _time(request["seconds"])
    if request["times"] > 1:
        return f"error {http_status}, {request['times']:,} times"
    if http_status is None:
        return f"its client left after {seconds}"
    if http_status >= 400:
        return f"error {http_status} after {seconds}"
    return f"broke off after {seconds}" if request["error"] else f"took {seconds}"


def _heading(request: Report) -> str:
    served = request["served_by"]
    name = request["model"]
    if served and name not in ("", DEFAULT_MODEL, served):
        name = f"{served}, asked for as {name}"
    return f"{_clock(request['time'])}  {request['api']}  {name or served or ''}".rstrip()


def _figures(request: Report) -> Iterator[str]:
    if (miss := request["miss"]) and miss["kind"] == "new":
        yield miss["cause"]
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


def _clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())
