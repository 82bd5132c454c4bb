"""`fixserve connect`."""

import shlex
from pathlib import Path

import click

from fixserve.journal.remote import DEFAULT_URL, base_url
from fixserve_cli.connect.agents import AGENTS, Launch
from fixserve_cli.connect.clients import instructions
from fixserve_cli.connect.endpoint import endpoint_at
from fixserve_cli.connect.running import program_of, run_agent, warn_of_a_small_context
from fixserve_cli.context import Invocation, api_key_option, pass_invocation
from fixserve_cli.launch.running_servers import server_at
from fixserve_cli.launch.users import using
from fixserve_cli.serve import end_as


class AgentCommand(click.Command):
    """Takes an agent's own arguments after `--`, and says so when that is missing."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            places = (at for at, word in enumerate(given) if word.startswith(error.option_name))
            words = [*given[: next(places, len(given))], "--", error.option_name]
            if "--api-key" in " ".join(words):
                words = ["...", "--", error.option_name]
            remedy = f"If it is the agent's, put -- before it: {ctx.command_path} {' '.join(words)}"
            raise click.UsageError(f"{error.format_message()}\n{remedy} ...", ctx) from None


class _AgentName(click.Choice[str]):
    """Takes an agent's name, or that of its command."""

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> str:
        names = {agent.command: name for name, agent in AGENTS.items()}
        return super().convert(names.get(str(value), value), param, ctx)


AGENT_NAME = _AgentName(list(AGENTS))
arguments_of_the_agent = click.argument(
    "arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS]"
)


@click.command(cls=AgentCommand)
@click.argument("agent", type=AGENT_NAME, required=False)
@arguments_of_the_agent
@click.option("--url", default=DEFAULT_URL, show_default=True, help="The server.")
@api_key_option
@click.option("--model", metavar="NAME", help="One that the server lists, in place of its own.")
@click.option(
    "--context", type=click.IntRange(1024), metavar="TOKENS", help="In place of the model's size."
)
@click.option(
    "--print",
    "only_print",
    is_flag=True,
    help="Show the settings, and run nothing. With no agent, show those for any other client.",
)
@pass_invocation
def connect(
    invocation: Invocation,
    agent: str | None,
    arguments: tuple[str, ...],
    url: str,
    api_key: str | None,
    model: str | None,
    context: int | None,
    only_print: bool,
) -> None:
    """Run a coding agent against a running server. ARGS are the agent's own."""
    if agent is None and not only_print:
        raise click.UsageError(f"Name one of {', '.join(AGENTS)}, or give --print for any other.")
    endpoint = endpoint_at(base_url(url), invocation.api_key(api_key), model, context)
    if agent is None:
        click.echo(instructions(endpoint))
        return
    warn_of_a_small_context(agent, endpoint.context)
    if only_print:
        _print_script(AGENTS[agent].command, AGENTS[agent].launch(endpoint, Path()), arguments)
        return
    program = program_of(agent)
    with using(server_at(endpoint.url)):
        status = run_agent(agent, program, endpoint, arguments)
    end_as(status)


def _print_script(command: str, launch: Launch, arguments: tuple[str, ...]) -> None:
    """Print a shell script that starts the agent."""
    for path, text in launch.files.items():
        click.echo(f"printf '%s\\n' {shlex.quote(text)} > {shlex.quote(str(path))}")
    for name, value in launch.variables.items():
        click.echo(f"export {name}={shlex.quote(value)}")
    click.echo(shlex.join([command, *launch.arguments, *arguments]))
