"""`fixserve launch`."""

import os
from contextlib import ExitStack

import click
from filelock import FileLock

from fixserve.errors import printable
from fixserve_cli.connect import AGENT_NAME, AgentCommand, arguments_of_the_agent
from fixserve_cli.connect.agents import AGENTS
from fixserve_cli.connect.endpoint import endpoint_at
from fixserve_cli.connect.running import program_of, run_agent, warn_of_a_small_context
from fixserve_cli.context import Invocation, api_key_option, pass_invocation
from fixserve_cli.launch.choice import SERVERS, choose_server, flags_for
from fixserve_cli.launch.models import ModelSource, find_model
from fixserve_cli.launch.running_servers import RunningServer, server_with
from fixserve_cli.launch.starting import log_folder, start_server, wait_until_loaded
from fixserve_cli.launch.users import using
from fixserve_cli.serve import end_as


@click.command(cls=AgentCommand)
@click.argument("agent", type=AGENT_NAME)
@click.argument("model")
@arguments_of_the_agent
@click.option("--server", type=click.Choice(SERVERS), help="In place of the one that suits it.")
@click.option(
    "--context", type=click.IntRange(1024), metavar="TOKENS", help="In place of the one that fits."
)
@api_key_option
@pass_invocation
def launch(
    invocation: Invocation,
    agent: str,
    model: str,
    arguments: tuple[str, ...],
    server: str | None,
    context: int | None,
    api_key: str | None,
) -> None:
    """Start a server for MODEL, run a coding agent on it, and stop the server afterwards.

    MODEL is an MLX folder, a GGUF file, or a repository on Hugging Face, such as ORG/NAME or
    ORG/NAME-GGUF:Q4_K_M. ARGS are the agent's own.
    """
    program = program_of(agent)
    if api_key is not None:
        invocation.flags["api_key"] = api_key
    key = invocation.settings.api_key
    source = find_model(model)
    with ExitStack() as stack:
        running = _use_or_start(invocation, stack, source, agent, server, context)
        wait_until_loaded(running, source)
        endpoint = endpoint_at(running.url, key, running.model, context)
        _say(f"{source.name} is ready, with a context of {endpoint.context:,} tokens.")
        _say(f"Status page: {running.url}/fixserve/")
        warn_of_a_small_context(agent, endpoint.context)
        status = run_agent(agent, program, endpoint, arguments)
    end_as(status)


def _use_or_start(
    invocation: Invocation,
    stack: ExitStack,
    source: ModelSource,
    agent: str,
    wanted_server: str | None,
    context: int | None,
) -> RunningServer:
    """Return a server that has the model, and keep it running for as long as `stack` is open."""
    key = invocation.settings.api_key
    if running := _use_a_running_one(stack, source, key):
        return running
    name = choose_server(invocation, source, wanted_server)
    source.download()
    flags = flags_for(name, source, AGENTS[agent], invocation.settings, context)
    # Of two launches at once, the second must find the first one's server.
    with FileLock(log_folder() / "starting.lock"):
        if running := _use_a_running_one(stack, source, key):
            return running
        running = start_server(invocation, name, flags, stack)
    _say(f"Starting {name}. Its log: {running.log}")
    return running


def _use_a_running_one(
    stack: ExitStack, source: ModelSource, key: str | None
) -> RunningServer | None:
    running = server_with(source, key)
    if running is None or not stack.enter_context(using(running)):
        return None
    _say(f"Using the server at {running.url}, which has this model.")
    return running


def _say(line: str) -> None:
    click.echo(printable(line.replace(os.path.expanduser("~/"), "~/")), err=True)
