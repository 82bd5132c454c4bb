"""Commands that become another program, so that its signals and exit status are its own."""

import os
import signal
from collections.abc import Sequence
from typing import NoReturn

import click

from fixserve import FixserveError, Server
from fixserve.interpreter import installed_versions
from fixserve.launch import activating_environment
from fixserve_cli.context import Invocation, fail, pass_invocation


class _ServerCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["arguments"] = args  # all the server's own, even --help and --
        return []


def launch_command(server: Server) -> click.Command:
    @pass_invocation
    def launch(invocation: Invocation, arguments: list[str]) -> None:
        python = invocation.python()
        if installed_versions(python, [server])[server.name] is None:
            raise FixserveError(
                f"{server.distribution} is not installed for {python}. Install it there, or "
                f"name its environment: fixserve --python PATH {server.name} ..."
            )
        _become([python, *server.launch, *arguments], invocation)

    summary = f"Start {server.name}'s server, fixed. All arguments are its own."
    return _ServerCommand(server.name, callback=launch, help=summary, add_help_option=False)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@pass_invocation
def run(invocation: Invocation, command: tuple[str, ...]) -> None:
    """Run any Python program, and its children, with the fixes."""
    _become(command, invocation)


def _become(command: Sequence[str], invocation: Invocation) -> NoReturn:
    environment = activating_environment(invocation.registry, invocation.settings)
    # Python ignores these, and an ignored signal would stay ignored in the new program.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        message = f"Cannot run {command[0]!r}: {error.strerror}. Check its name and your PATH."
        fail(message, 127 if isinstance(error, FileNotFoundError) else 126)
