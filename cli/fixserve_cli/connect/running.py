"""Runs an agent in the terminal, with temporary files for its settings."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import click

from fixserve.gateway.private_folder import is_own
from fixserve.journal.remote import is_loopback
from fixserve_cli.connect.agents import AGENTS
from fixserve_cli.connect.endpoint import Endpoint
from fixserve_cli.context import fail

_FILE_CHECK_SECONDS = 1
# An agent may clear the screen as it starts.
_READING_SECONDS = 3


def program_of(agent: str) -> str:
    """Return the path of an agent's command, or exit with the command that installs it."""
    command = AGENTS[agent].command
    program = shutil.which(command)
    if program is None:
        fail(f"{command} is not on PATH. Install it: {AGENTS[agent].installation}", 127)
    return program


def warn_of_a_small_context(agent: str, context: int) -> None:
    """Say so if an agent would do little but compact its conversation."""
    least = AGENTS[agent].least_context
    if context >= least:
        return
    click.echo(
        f"Warning: A context of {context:,} tokens is too small for {agent}, which needs at least "
        f"{least:,}. It will compact again and again, or fail.\nGive the server a larger context, "
        "with -c on llama-server or --n_ctx on llama-cpp. If the model or the memory allows no "
        "more, take another model, or an agent that needs less, such as pi.",
        err=True,
    )
    if sys.stderr.isatty():
        time.sleep(_READING_SECONDS)


def run_agent(agent: str, program: str, server: Endpoint, arguments: Sequence[str]) -> int:
    """Run an agent until it ends, and return its status, which is negative for a signal."""
    with tempfile.TemporaryDirectory(prefix="fixserve-") as folder:
        launch = AGENTS[agent].launch(server, Path(folder))
        variables = os.environ | launch.variables | _no_proxy_variables(server.url)
        return _run([program, *launch.arguments, *arguments], variables, launch.files)


def _no_proxy_variables(url: str) -> dict[str, str]:
    """Return variables that keep a loopback address from any proxy, which could not reach it."""
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if not is_loopback(url) or given == "*":
        return {}
    hosts = ",".join(filter(None, (given, urlsplit(url).hostname)))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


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
    handlers = {}
    for number in (signal.SIGINT, signal.SIGQUIT):  # the terminal sends these to both
        handlers[number] = signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        handlers[number] = signal.signal(number, lambda number, _: agent.send_signal(number))
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return agent.wait(_FILE_CHECK_SECONDS)
            with suppress(OSError):
                _write_missing(files)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
