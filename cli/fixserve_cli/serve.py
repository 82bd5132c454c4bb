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
from fixserve.host.selection import as_shown, decide, remarks
from fixserve.host.settings import Settings
from fixserve_cli.context import Invocation, fail, pass_invocation
from fixserve_cli.launch import LOG_VARIABLE


class _ServerCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["arguments"] = args  # all the server's own, even --help and --
        return []


def launch_command(server: Server) -> click.Command:
    """Return the command that starts a server."""

    @pass_invocation
    def launch(invocation: Invocation, arguments: list[str]) -> None:
        _launch(server, invocation, arguments)

    purpose = f"Start {server.name} with the fixes. All arguments are the server's own."
    return _ServerCommand(server.name, callback=launch, help=purpose, add_help_option=False)


def _launch(server: Server, invocation: Invocation, arguments: list[str]) -> NoReturn:
    """Run the server behind the gateway if a fix needs that, and else in place of this process."""
    if LOG_VARIABLE in os.environ:
        from fixserve_cli.launch.users import end_after_the_last_user

        end_after_the_last_user()
    if server.program:
        program, version = _find_native(server, invocation)
    else:
        program, version = _find_in_python(server, invocation)
    _refuse_own_flags(server, program, arguments)
    _print_settings_files(invocation)
    invocation.settings = for_a_launch(invocation.settings)
    settings = invocation.settings
    variables = dict(os.environ) if server.program else _activating_variables(invocation)
    variables.pop("FIXSERVE_API_KEY", None)

    fixes = invocation.registry.fixes_of(server.name)
    gateway_fixes = [fix for fix in fixes if server.runs_in_gateway(fix)]
    decisions = [decide(fix, server, version, settings, fixes) for fix in gateway_fixes]
    skipped = [decision for decision in decisions if decision.state == "skipped"]
    if settings.strict and skipped:
        raise FixserveError(f"Strict mode: {skipped[0].fix.id} {skipped[0].reason}.")

    has_active_fix = any(decision.active for decision in decisions)
    needing_gateway = _settings_of_the_gateway(settings)
    if server.backend and not settings.in_process and (has_active_fix or needing_gateway):
        backend = pkgutil.resolve_name(server.backend)(program, arguments, variables)
        backend.version = version
        if settings.idle_seconds and not backend.can_sleep():
            raise FixserveError("One rank of several cannot sleep. Leave --idle-seconds out.")
        if backend.only_prints():
            _exec([*program, *arguments], variables)
        if backend.wants_gateway():
            from fixserve.gateway.run import run_gateway

            end_as(run_gateway(server, backend, decisions, settings))
    if needing_gateway:
        _refuse_without_gateway(needing_gateway[0], "Leave it out, or leave out --in-process.")
    if server.program:
        release = f"{server.name} {as_shown(version)}"
        notice = f"fixserve: {release} runs with no gateway, and so with no fix"
        inactive = [decision for decision in decisions if not decision.active]
        click.echo("\n".join([notice, *remarks(inactive)]), err=True)
    _exec([*program, *arguments], variables)


def _settings_of_the_gateway(settings: Settings) -> list[str]:
    """Return the names of the settings in force that only the gateway can obey."""
    return [name for name in ("api_key", "idle_seconds") if getattr(settings, name)]


def _refuse_without_gateway(setting: str, remedy: str) -> NoReturn:
    raise FixserveError(f"The setting {setting} needs the gateway, and this has none. {remedy}")


def _refuse_own_flags(server: Server, program: list[str], arguments: list[str]) -> None:
    """Refuse a flag of fixserve's among the server's arguments.

    A flag passes if the server has one of that name too, or one that it is short for.
    """
    options = click.get_current_context().find_root().command.params
    own = {name for option in options for name in (*option.opts, *option.secondary_opts)}
    own.difference_update(["--version", *server.shared_flags])
    flags = takewhile(lambda argument: argument != "--", arguments)
    names = [flag.partition("=")[0] for flag in flags]
    suspects = [name for name in names if name in own]
    if not suspects:
        return
    usage = ""
    with suppress(OSError, subprocess.SubprocessError):
        command = [*program, "--help"]
        usage = subprocess.run(command, capture_output=True, errors="replace", timeout=60).stdout
    if "--port" not in usage:  # the server has not listed its flags
        return
    for name in suspects:
        if name not in usage:
            raise FixserveError(
                f"{name} is a flag of fixserve's, but all after `{server.name}` is the server's. "
                f"Put it before: fixserve {name} ... {server.name} ..."
            )


def _find_in_python(server: Server, invocation: Invocation) -> tuple[list[str], str]:
    """Return the command that starts a Python server, and the server's version."""
    chosen = invocation.chosen_python()
    found = find_servers([server], chosen).get(server.name)
    if found is None:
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


def _find_native(server: Server, invocation: Invocation) -> tuple[list[str], str]:
    """Return the command that starts a native server, and the server's version."""
    binary = find_binary(server, invocation.binary)
    if binary is None:
        raise FixserveError(
            f"{server.program} is not on PATH.\n{_how_to_install(server)}\n"
            f"Or say where it is: fixserve --binary PATH {server.name} ..."
        )
    return [binary], binary_version(server, binary)


def _activating_variables(invocation: Invocation) -> dict[str, str]:
    return activating_environment(invocation.registry, invocation.settings)


def end_as(status: int) -> NoReturn:
    """Exit as the child did. A negative `status` is the signal that ended it."""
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
    if invocation.settings.api_key:  # a server that it starts would be open to all
        remedy = "Start a server with `fixserve SERVER ...`, or leave the key out of the settings."
        _refuse_without_gateway("api_key", remedy)
    _print_settings_files(invocation)
    _exec(command, _activating_variables(invocation))


def _print_settings_files(invocation: Invocation) -> None:
    for line in invocation.settings.files_notice():
        click.echo(line, err=True)


def _exec(command: Sequence[str], environment: dict[str, str]) -> NoReturn:
    """Replace this process with a command."""
    # Python ignores these, and an ignored signal would stay ignored in the new program.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        message = f"Cannot run {command[0]!r}: {error.strerror}. Check its name and your PATH."
        fail(message, 127 if isinstance(error, FileNotFoundError) else 126)
