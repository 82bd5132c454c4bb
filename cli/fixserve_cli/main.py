"""The `fixserve` command."""

from functools import cache
from importlib import import_module
from typing import Any

import click

import fixserve
from fixserve.host.registry import Registry
from fixserve_cli.context import Invocation, fail, python_option
from fixserve_cli.serve import launch_command

# Imported on use, so that starting a server does not wait for the others' libraries.
_COMMANDS = {
    "launch": "launch.command:launch",
    "connect": "connect:connect",
    "run": "serve:run",
    "enable": "permanent:enable",
    "disable": "permanent:disable",
    "status": "status:status",
    "service": "service:service",
    "cache": "cache:cache",
    "list": "fixes:list_fixes",
    "explain": "fixes:explain",
    "compat": "compat:compat",
    "doctor": "doctor:doctor",
    "soak": "soak:soak",
    "bench": "bench:bench",
}

_registry = cache(Registry.installed)


def _can_launch(server: fixserve.Server) -> bool:
    return bool(server.launch or server.program)


class _Commands(click.Group):
    """Offers a command for each server that can be launched, and those in `_COMMANDS`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        servers = _registry().servers.values()
        launchable = [server.name for server in servers if _can_launch(server)]
        return [*launchable, *_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            module, name = _COMMANDS[cmd_name].split(":")
            command: click.Command = getattr(import_module(f"fixserve_cli.{module}"), name)
            return command
        server = _registry().servers.get(cmd_name)
        return launch_command(server) if server and _can_launch(server) else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except fixserve.FixserveError as error:
            fail(str(error), 2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--only", multiple=True, metavar="GLOB", help="Apply only these fixes.")
@click.option("--disable", multiple=True, metavar="GLOB", help="Leave these fixes off.")
@click.option("--strict/--no-strict", default=None, help="Stop if a fix or plugin is skipped.")
@click.option("--debug/--no-debug", default=None, help="Log the gateway's steps for each request.")
@click.option(
    "--penalty-window", metavar="TOKENS", help="The penalties' default window; -1 is everything."
)
@click.option("--checkpoint-bytes", metavar="SIZE", help="The memory that checkpoints may take.")
@click.option("--memory-bytes", metavar="SIZE", help="The memory for weights, requests and caches.")
@click.option("--disk-cache-bytes", metavar="SIZE", help="The disk for prompt caches; 0 is off.")
@click.option("--in-process/--gateway", default=None, help="Start the server with no gateway.")
@click.option(
    "--stall-seconds", metavar="N", help="Restart a server that shows no progress so long."
)
@click.option("--idle-seconds", metavar="N", help="End an idle server until the next request.")
@click.option("--api-key", metavar="KEY", help="The key that clients must send.")
@click.option("--alias", multiple=True, metavar="GLOB", help="More names for the server's model.")
@click.option("--binary", metavar="PATH", help="llama-server, if it is not on PATH.")
@click.option("--config", metavar="FILE", help="Read this file in place of any fixserve.toml.")
@python_option
@click.version_option(fixserve.__version__, message="fixserve %(version)s")
@click.pass_context
def main(
    ctx: click.Context, /, config: str | None, python: str | None, binary: str | None, **flags: Any
) -> None:
    """Run local LLM servers, unmodified, with their known faults fixed."""
    ctx.obj = Invocation(_registry(), flags, config, python, binary)
