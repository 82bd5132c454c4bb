"""`fixserve connect`."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import click

from fixserve import FixserveError
from fixserve.errors import printable, suggestion
from fixserve.gateway.private_folder import is_own
from fixserve.journal.remote import base_url, fetch, is_loopback
from fixserve.protocol.paths import Body, objects_in
from fixserve_cli.agents import AGENTS, Endpoint, Launch
from fixserve_cli.context import fail
from fixserve_cli.launch import end_as

_DUMMY_KEY = "no-key"
_FILE_CHECK_SECONDS = 1


@click.command()
@click.argument("agent", type=click.Choice(list(AGENTS)))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS]")
@click.option("--url", default="http://127.0.0.1:8080", show_default=True, help="The server.")
@click.option("--api-key", metavar="KEY", help="The server's own API key, if it has one.")
@click.option("--model", metavar="NAME", help="One that the server lists, in place of its own.")
@click.option(
    "--context", type=click.IntRange(1024), metavar="TOKENS", help="In place of the model's size."
)
@click.option("--print", "only_print", is_flag=True, help="Show the settings, and run nothing.")
def connect(
    agent: str,
    arguments: tuple[str, ...],
    url: str,
    api_key: str | None,
    model: str | None,
    context: int | None,
    only_print: bool,
) -> None:
    """Run a coding agent against a running server. ARGS are the agent's own."""
    server = _endpoint(base_url(url), api_key, model, context)
    if only_print:
        _print_script(agent, AGENTS[agent].launch(server, Path()), arguments)
        return
    program = shutil.which(agent)
    if program is None:
        fail(f"{agent} is not on PATH. Install it: {AGENTS[agent].installation}", 127)
    with tempfile.TemporaryDirectory(prefix="fixserve-") as folder:
        launch = AGENTS[agent].launch(server, Path(folder))
        variables = os.environ | launch.variables | _no_proxy_variables(server.url)
        status = _run([program, *launch.arguments, *arguments], variables, launch.files)
    end_as(status)


def _endpoint(url: str, key: str | None, wanted: str | None, context: int | None) -> Endpoint:
    """Ask the server for its model and that model's context size."""
    # This checks the key. Some servers list their models without one, and the agent would then
    # fail with a less clear message.
    fetch(url, "/fixserve/status", key, {"servers"})
    entries = objects_in(fetch(url, "/v1/models", key, {"data"})["data"])
    listed = {str(entry.get("id")): entry for entry in entries}
    name = wanted or _default_model(listed)
    if name is None:
        names = ", ".join(listed) or "none"
        message = f"No model is loaded. Name one with --model. It has: {names}."
        raise FixserveError(printable(message))
    if name not in listed:
        raise FixserveError(printable(f"{url} lists no model {name!r}.{suggestion(name, listed)}"))
    size = context or listed[name].get("context_length")
    if type(size) is not int:
        message = f"{url} does not tell the context size of {name!r}. Give it with --context."
        raise FixserveError(message)
    return Endpoint(url, key or _DUMMY_KEY, name, size)


def _default_model(listed: Mapping[str, Body]) -> str | None:
    """Return the only model, or else the one that the server marks as its default."""
    if len(listed) == 1:
        return next(iter(listed))
    return next((name for name, entry in listed.items() if entry.get("default")), None)


def _no_proxy_variables(url: str) -> dict[str, str]:
    """Return variables that keep a loopback address from any proxy, which could not reach it."""
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if not is_loopback(url) or given == "*":
        return {}
    hosts = ",".join(filter(None, (given, urlsplit(url).hostname)))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def _print_script(agent: str, launch: Launch, arguments: tuple[str, ...]) -> None:
    """Print a shell script that starts the agent."""
    for path, text in launch.files.items():
        click.echo(f"printf '%s\\n' {shlex.quote(text)} > {shlex.quote(str(path))}")
    for name, value in launch.variables.items():
        click.echo(f"export {name}={shlex.quote(value)}")
    click.echo(shlex.join([agent, *launch.arguments, *arguments]))


def _write_missing(files: Mapping[Path, str]) -> None:
    for path, text in files.items():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if is_own(path.parent) and not path.exists():
            path.write_text(text, encoding="utf-8")


def _run(command: list[str], variables: dict[str, str], files: Mapping[Path, str]) -> int:
    """Run the agent with its temporary files, and write them again if a sweep removes them."""
    _write_missing(files)
    try:
        agent = subprocess.Popen(command, env=variables)
    except (OSError, ValueError) as error:
        fail(f"Cannot run {command[0]}: {error}. Install it again.", 126)
    for number in (signal.SIGINT, signal.SIGQUIT):  # the terminal sends these to both
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: agent.send_signal(number))
    while True:
        with suppress(subprocess.TimeoutExpired):
            return agent.wait(_FILE_CHECK_SECONDS)
        with suppress(OSError):
            _write_missing(files)
