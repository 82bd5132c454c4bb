"""`fixserve service`."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from fixserve import FixserveError
from fixserve.errors import printable
from fixserve.host.settings import load_settings
from fixserve_cli.context import Invocation, pass_invocation
from fixserve_cli.service.managers import Job, manager

# A service starts with next to no environment. These say where programs, models and settings are.
_CARRIED = re.compile(r"PATH|FIXSERVE_\w+|HF_HOME|HF_HUB_\w+|LLAMA_CACHE|XDG_(CONFIG|CACHE)_HOME")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_KEY_FLAG = "--api-key"

_command_argument = click.argument(
    "command", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND"
)
_name_option = click.option("--name", help="By default, the server's name and any --port.")


@click.group()
def service() -> None:
    """Have launchd or systemd keep a server on."""


@service.command()
@_command_argument
@_name_option
@pass_invocation
def install(invocation: Invocation, command: tuple[str, ...], name: str | None) -> None:
    """Write the file that starts COMMAND at login, such as: fixserve mlx-lm --model MODEL."""
    if not command:
        raise click.UsageError("Give the command after --, as in: -- fixserve mlx-lm --model MODEL")
    job = _job_for(invocation, list(command), name)
    system = manager()
    path = system.path_of(job.name)
    was_there = path.exists()
    if was_there and not system.is_ours(path):
        raise FixserveError(f"{path} was not written by fixserve. Choose another --name.")
    try:
        system.prepare(job)
        _write_privately(path, system.render(job))
    except OSError as error:
        raise FixserveError(f"Cannot write {path}: {error.strerror}.") from None
    click.echo(printable(f"{'Replaced' if was_there else 'Wrote'} {path}"))
    click.echo(f"To start it now and at each login:\n  {system.start_command(job.name, was_there)}")
    click.echo(printable(f"Its log: {system.log_hint(job.name)}"))


@service.command()
@_command_argument
@_name_option
@pass_invocation
def remove(invocation: Invocation, command: tuple[str, ...], name: str | None) -> None:
    """Delete the file for COMMAND, or the only one that there is."""
    system = manager()
    installed = system.installed()
    if name is None and command:
        name = _name_for(invocation, command)
    elif name is None and len(installed) == 1:
        name = installed[0]
    if name is None or name not in installed:
        known = f"Give --name one of: {', '.join(installed)}." if installed else "There is none."
        raise FixserveError(f"Which service? {known}")
    for path in system.files_of(name):
        path.unlink(missing_ok=True)
    click.echo(printable(f"Removed {system.path_of(name)}"))
    click.echo(f"If it is running, stop it:\n  {system.stop_command(name)}")


def _job_for(invocation: Invocation, command: list[str], name: str | None) -> Job:
    name = name or _name_for(invocation, command)
    if not _NAME.fullmatch(name):
        raise FixserveError(f"{name!r} cannot name a service. Give --name letters, digits and -_.")
    if any(not word.isprintable() for word in (*command, os.getcwd())):
        raise FixserveError("The command or the current folder has a control character in it.")
    variables = {key: value for key, value in os.environ.items() if _CARRIED.fullmatch(key)}
    first = command[0]
    if os.path.basename(first) == "fixserve":
        program, *arguments = command
        program = _found(program) if os.sep in program else _own_program()
    elif first.startswith("-") or first in invocation.registry.servers or first == "run":
        program = _own_program()
        arguments = command
    else:
        return Job(name, [_found(first), *command[1:]], variables, Path.cwd())
    arguments = [*_flags_before(click.get_current_context().find_root()), *arguments]
    arguments, key = _without_the_key(invocation, arguments)
    if key is not None:  # any user of the machine can read a command line
        variables["FIXSERVE_API_KEY"] = load_settings({"api_key": key}).api_key or ""
    return Job(name, [program, *arguments], variables, Path.cwd())


def _flags_before(root: click.Context) -> list[str]:
    """Return fixserve's own flags that were given before `service`, which are for the server."""
    words = []
    for option in root.command.params:
        value: Any = root.params.get(option.name or "")
        if isinstance(value, bool):
            words.append(option.opts[0] if value else option.secondary_opts[0])
        elif value is not None:
            for each in value if option.multiple else [value]:
                words += [option.opts[0], each]
    return words


def _without_the_key(invocation: Invocation, arguments: list[str]) -> tuple[list[str], str | None]:
    """Take --api-key out of the flags that stand before the server's name."""
    commands = (*invocation.registry.servers, "run")
    end = next((at for at, word in enumerate(arguments) if word in commands), None)
    if end is None:
        servers = ", ".join(
            name for name, each in invocation.registry.servers.items() if each.backend
        )
        raise FixserveError(f"The command names no server. It needs one of: {servers}.")
    kept = []
    key = None
    words = iter(arguments[:end])
    for word in words:
        flag, has_value, value = word.partition("=")
        if flag == _KEY_FLAG:
            key = value if has_value else next(words, "")
        else:
            kept.append(word)
    return [*kept, *arguments[end:]], key


def _name_for(invocation: Invocation, command: Sequence[str]) -> str:
    servers = (word for word in command if word in invocation.registry.servers)
    name = next(servers, os.path.basename(command[0]))
    words = [part for word in command for part in word.split("=", 1)]
    ports = [value for flag, value in pairwise(words) if flag == "--port"]
    return "-".join([name, *ports[-1:]])


def _own_program() -> str:
    """Return the path of the fixserve command that is running."""
    if os.path.basename(sys.argv[0]) == "fixserve":
        return os.path.abspath(sys.argv[0])
    return _found(os.path.join(sysconfig.get_path("scripts"), "fixserve"))


def _found(program: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise FixserveError(f"There is no program {shlex.quote(program)}. Check its name and PATH.")
    return os.path.abspath(path)


def _write_privately(path: Path, data: bytes) -> None:
    """Write a file that only its owner can read, since it may hold a key."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.chmod(0o600)
    path.write_bytes(data)
