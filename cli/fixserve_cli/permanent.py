"""`fixserve enable` and `fixserve disable`."""

import click

from fixserve import FixserveError
from fixserve.host import permanent
from fixserve.host.interpreter import installed_versions
from fixserve_cli.context import Invocation, pass_invocation, python_option


@click.command()
@python_option
@pass_invocation
def enable(invocation: Invocation, python: str | None) -> None:
    """Apply the fixes in every program of an environment, from now on."""
    if invocation.config or any(value not in (None, ()) for value in invocation.flags.values()):
        raise FixserveError(
            "enable does not keep flags. Put the settings in ~/.config/fixserve/fixserve.toml "
            "or in FIXSERVE_* variables, which each program reads as it starts."
        )
    invocation.warn_of_plugins()
    interpreter = invocation.python(python)
    trigger = permanent.enable(interpreter, invocation.registry)
    click.echo(f"Enabled for {interpreter}, through {trigger}. Restart the server.")
    if not any(installed_versions(interpreter, invocation.registry.servers.values()).values()):
        click.echo("No known server is installed there yet. Did you mean to pass --python?")


@click.command()
@python_option
@pass_invocation
def disable(invocation: Invocation, python: str | None) -> None:
    """Undo `enable`."""
    interpreter = invocation.python(python)
    state = "Disabled" if permanent.disable(interpreter) else "It was not enabled"
    click.echo(f"{state} for {interpreter}.")
