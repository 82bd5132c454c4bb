"""Commands that start another program. Its signals and its exit status pass through."""

import os
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NoReturn

import click

from fixserve import FixserveError, Server
from fixserve.host.discovery import find_servers
from fixserve.host.launch import activating_environment, for_a_launch, launch_arguments
from fixserve.host.native import binary_version, find_binary
from fixserve.host.selection import decide, remarks
from fixserve_cli.context import Invocation, fail, pass_invocation


class _ServerCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["arguments"] = args  # all the server's own, even --help and --
        return []


def launch_command(server: Server) -> click.Command:
    @pass_invocation
    def launch(invocation: Invocation, arguments: list[str]) -> None:
        program, version = (_native if server.program else _in_python)(server, invocation)
        _refuse_own_flags(server, program, arguments)
        _name_settings_files(invocation)
        invocation.settings = for_a_launch(invocation.settings)
        settings, fixes = invocation.settings, invocation.registry.fixes_of(server.name)
        variables = dict(os.environ) if server.program else _activating(invocation)
        outside = (fix for fix in fixes if server.runs_in_gateway(fix))
        decisions = [decide(fix, server, version, settings, fixes) for fix in outside]
        if settings.strict and (skipped := [d for d in decisions if d.state == "skipped"]):
            raise FixserveError(f"Strict mode: {skipped[0].fix.id} {skipped[0].reason}.")
        if server.backend and not settings.in_process and any(d.active for d in decisions):
            backend = pkgutil.resolve_name(server.backend)(program, arguments, variables)
            backend.version = version
            if backend.wants_gateway():
                from fixserve.gateway.run import run_gateway

                end_as(run_gateway(server, backend, decisions, settings))
        elif server.program:
            notice = f"fixserve: {server.name} {version} runs with no gateway, and so with no fix"
            click.echo(
                "\n".join([notice, *remarks([d for d in decisions if not d.active])]), err=True
            )
        _become([*program, *arguments], variables)

    purpose = f"Start {server.name} with the fixes. All arguments are the server's own."
    return _ServerCommand(server.name, callback=launch, help=purpose, add_help_option=False)


def _refuse_own_flags(server: Server, program: list[str], arguments: list[str]) -> None:
    """Unless the server has a flag of that name too, or one that it is short for."""
    options = click.get_current_context().find_root().command.params
    own = {name for option in options for name in (*option.opts, *option.secondary_opts)}
    given = (argument.partition("=")[0] for argument in takewhile("--".__ne__, arguments))
    if not (found := [name for name in given if name in own - {"--version"}]):
        return
    usage = ""
    with suppress(OSError, subprocess.SubprocessError):
        asking = [*program, "--help"]
        usage = subprocess.run(asking, capture_output=True, errors="replace", timeout=60).stdout
    for name in found if "--port" in usage else ():
        if name not in usage:
            raise FixserveError(
                f"{name} is a flag of fixserve's, but all after `{server.name}` is the server's. "
                f"Put it before: fixserve {name} ... {server.name} ..."
            )


def _in_python(server: Server, invocation: Invocation) -> tuple[list[str], str]:
    chosen = invocation.chosen_python()
    if (found := find_servers([server], chosen).get(server.name)) is None:
        raise _not_installed(server, chosen)
    os.environ.update(found.variables)
    if server.check_installation:
        server.check_installation(found.python)
    if chosen is None:
        source = f"found through {found.command}" if found.command else "fixserve's own"
        click.echo(f"fixserve: {server.name} runs on {found.python}, {source}", err=True)
    return [found.python, *launch_arguments(server)], found.version


def _not_installed(server: Server, chosen: str | None) -> FixserveError:
    elsewhere = f"name its environment: fixserve --python PATH {server.name} ..."
    missing = f"{server.distribution} is not installed for {chosen or sys.executable}"
    if chosen:
        return FixserveError(f"{missing}. Install it there, or {elsewhere}")
    return FixserveError(
        f"{missing}, and was not found on PATH.\n{_how_to_install(server)}\nOr {elsewhere}"
    )


def _how_to_install(server: Server) -> str:
    return f"Install it: {server.install_command}" if server.install_command else "Install it."


def _native(server: Server, invocation: Invocation) -> tuple[list[str], str]:
    if (binary := find_binary(server, invocation.binary)) is None:
        raise FixserveError(
            f"{server.program} is not on PATH.\n{_how_to_install(server)}\n"
            f"Or say where it is: fixserve --binary PATH {server.name} ..."
        )
    return [binary], binary_version(server, binary)


def _activating(invocation: Invocation) -> dict[str, str]:
    return activating_environment(invocation.registry, invocation.settings)


def end_as(status: int) -> NoReturn:
    """End as the child did, by the same signal too."""
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise SystemExit(status)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@pass_invocation
def run(invocation: Invocation, command: tuple[str, ...]) -> None:
    """Run any Python program, and its children, with the fixes."""
    _name_settings_files(invocation)
    _become(command, _activating(invocation))


def _name_settings_files(invocation: Invocation) -> None:
    for line in invocation.settings.files_notice():
        click.echo(line, err=True)


def _become(command: Sequence[str], environment: dict[str, str]) -> NoReturn:
    # Python ignores these, and an ignored signal would stay ignored in the new program.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        message = f"Cannot run {command[0]!r}: {error.strerror}. Check its name and your PATH."
        fail(message, 127 if isinstance(error, FileNotFoundError) else 126)
