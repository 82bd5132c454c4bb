"""The options that come before the command, and what the commands share."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import click

from fixserve.host.activation import check_setup
from fixserve.host.interpreter import resolve_python
from fixserve.host.registry import Registry
from fixserve.host.settings import Settings, load_settings


@dataclass
class Invocation:
    """Holds the plugins, and the options that were given before the command."""

    registry: Registry
    flags: dict[str, Any]
    config: str | None
    python_option: str | None
    binary: str | None

    @cached_property
    def settings(self) -> Settings:
        settings = load_settings(self.flags, self.config)
        check_setup(self.registry, settings)
        return settings

    def api_key(self, own_option: str | None) -> str | None:
        """Return the key that a command sends to a server: its own option, or else the setting."""
        return own_option or self.settings.api_key

    def python(self, own_option: str | None = None) -> str:
        """Return the Python that `--python` names, or else fixserve's own."""
        return self.chosen_python(own_option) or sys.executable

    def chosen_python(self, own_option: str | None = None) -> str | None:
        """Return the Python that `--python` names, after the command or before it, or None."""
        chosen = own_option or self.python_option
        return resolve_python(chosen) if chosen else None

    def warn_of_plugins(self) -> None:
        for problem in self.registry.problems:
            click.echo(f"fixserve: {problem}", err=True)


def fail(message: str, status: int) -> NoReturn:
    click.echo(f"Error: {message}", err=True)
    raise SystemExit(status)


pass_invocation = click.make_pass_decorator(Invocation)

python_option = click.option(
    "--python", metavar="PATH", help="The Python, or the environment, that the server lives in."
)
api_key_option = click.option(
    "--api-key", metavar="KEY", help="The server's API key, if it has one."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
