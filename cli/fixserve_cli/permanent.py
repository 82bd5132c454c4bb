"""`fixserve enable` and `fixserve disable`."""

import sys

import click

from fixserve import FixserveError, Server
from fixserve.host import apps, permanent
from fixserve.host.discovery import find_servers
from fixserve_cli.context import Invocation, pass_invocation, python_option

_app_option = click.option(
    "--app", metavar="NAME", help="Find the Python of this app: lm-studio or omlx."
)


@click.command()
@python_option
@_app_option
@pass_invocation
def enable(invocation: Invocation, python: str | None, app: str | None) -> None:
    """Apply the fixes in every program of an environment, from now on."""
    if invocation.config or any(value not in (None, ()) for value in invocation.flags.values()):
        raise FixserveError(
            "enable does not keep flags. Put the settings in ~/.config/fixserve/fixserve.toml "
            "or in FIXSERVE_* variables, which each program reads as it starts."
        )
    invocation.warn_of_plugins()
    if app is not None:
        for interpreter, pth_file in apps.enable(
            _app(invocation, app, python), invocation.registry
        ):
            click.echo(f"Enabled for {interpreter}, through {pth_file}.")
        click.echo("Restart the app. An update may undo this, which `fixserve list` tells.")
        return
    interpreters = _pythons_with_servers(invocation, python)
    for interpreter in interpreters or [invocation.python(python)]:
        pth_file = permanent.enable(interpreter, invocation.registry)
        click.echo(f"Enabled for {interpreter}, through {pth_file}. Restart the server.")
    if not interpreters:
        click.echo("No known server is installed there yet. Did you mean to pass --python?")


@click.command()
@python_option
@_app_option
@pass_invocation
def disable(invocation: Invocation, python: str | None, app: str | None) -> None:
    """Undo `enable`."""
    if app is not None:
        was_enabled = apps.disable(_app(invocation, app, python))
        state = "Disabled" if was_enabled else "It was not enabled"
        click.echo(f"{state} for {app}.")
        return
    first = invocation.python(python)
    others = [] if python or invocation.python_option else _pythons_with_servers(invocation, None)
    disabled = [each for each in dict.fromkeys([first, *others]) if permanent.disable(each)]
    for interpreter in disabled:
        click.echo(f"Disabled for {interpreter}.")
    if not disabled:
        click.echo(f"It was not enabled for {', '.join(others or [first])}.")


def _pythons_with_servers(invocation: Invocation, python: str | None) -> list[str]:
    """Return the chosen Python or fixserve's own if it has a server, and else those on PATH."""
    found = find_servers(invocation.registry.servers.values(), invocation.chosen_python(python))
    pythons = list(dict.fromkeys(each.python for each in found.values()))
    return [sys.executable] if sys.executable in pythons else pythons


def _app(invocation: Invocation, name: str, python: str | None) -> Server:
    if python or invocation.python_option:
        raise FixserveError("--app and --python each choose the Python. Give one.")
    return apps.named(name, invocation.registry)
