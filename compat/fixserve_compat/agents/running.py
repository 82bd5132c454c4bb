"""Runs a real agent through `fixserve connect`, shut off from everything but its server."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fixserve_compat import LiveServer
from fixserve_compat.agents import only_port
from fixserve_compat.agents.programs import PROGRAMS, folders_with
from fixserve_compat.agents.recorder import Recorded, Recording, recording
from fixserve_compat.agents.scripted import after_thinking, qwen_call, scripted_model

PROOF = "proof.txt"
FINISHED = "The task is finished."
_SECONDS = 240
_NAMESPACE = ("unshare", "--net", "--map-root-user")


@dataclass(frozen=True)
class Run:
    """An agent's exit status and output, and what it asked the server."""

    status: int
    output: str
    requests: list[Recorded]

    @property
    def turns(self) -> list[Recorded]:
        """The requests, without those that an agent makes on the side, such as for a title."""
        return [
            each for each in self.requests if each.body.get("tools") and "count" not in each.path
        ]


def task_of(agent: str) -> str:
    return f"TASK_FOR_{agent.upper().replace('-', '_')}"


def obedient_model() -> Path:
    """Return a model that, given an agent's task, writes the proof with that agent's tool."""
    scripts = {"": after_thinking("No task.", "Hello.")}
    for agent, program in PROGRAMS.items():
        arguments = {program.parameter: f"echo {agent} > {PROOF}"}
        edit = f"{PROOF}\n```\n{agent}\n```\n{FINISHED}"
        reply = qwen_call(program.tool, **arguments) if program.tool else edit
        scripts[task_of(agent)] = after_thinking(f"A job for {agent}.", reply)
    return scripted_model(scripts | {"<tool_response>": after_thinking("It ran.", FINISHED)})


@cache
def _has_namespaces() -> bool:
    is_there = shutil.which(_NAMESPACE[0]) is not None
    return is_there and not subprocess.run([*_NAMESPACE, "true"], capture_output=True).returncode


def without_network(command: list[str]) -> list[str]:
    """Return a command that runs with no network, where the system has namespaces for that."""
    return [*_NAMESPACE, *command] if _has_namespaces() else command


def on_loopback_alone(command: list[str]) -> list[str]:
    """Return a command that runs with a loopback of its own, and no other network."""
    if not _has_namespaces():
        return command
    return [*_NAMESPACE, sys.executable, "-I", only_port.__file__, os.devnull, "0", *command]


def run_agent(
    agent: str,
    server: LiveServer,
    folder: Path,
    task: str = "",
    variables: Mapping[str, str] | None = None,
    seconds: float = _SECONDS,
    *,
    goes_on: bool = False,
    context: int | None = None,
    described_by: LiveServer | None = None,
) -> Run:
    """Run an agent on a task in `folder`/work, with `folder`/home for its home.

    If it `goes_on`, the task is the next message of its last conversation. It is told of this
    `context`, in place of the model's. A bare server has to be `described_by` a patched one.
    """
    program = PROGRAMS[agent]
    home = folder / "home"
    work = folder / "work"
    for each in (home, work):
        each.mkdir(exist_ok=True)
    path = os.pathsep.join([*map(str, folders_with(agent)), "/usr/bin", "/bin"])
    environment = {"HOME": str(home), "PATH": path, **program.variables, **(variables or {})}
    with recording(server, folder, described_by) as proxy:
        connect = ["connect", agent, "--url", f"http://127.0.0.1:{proxy.port}"]
        if context:
            connect += ["--context", str(context)]
        command = [sys.executable, "-m", "fixserve_cli", *connect, "--", *program.arguments]
        if goes_on:
            command += program.going_on
        command.append(task or task_of(agent))
        return run_shut_off(command, proxy, work, environment, seconds)


def run_shut_off(
    command: list[str],
    proxy: Recording,
    work: Path,
    variables: dict[str, str],
    seconds: float = _SECONDS,
) -> Run:
    """Run a program in `work` with only these variables, and with no network but the proxy."""
    if _has_namespaces():
        gate = [sys.executable, "-I", only_port.__file__, str(proxy.socket), str(proxy.port)]
        command = [*_NAMESPACE, *gate, *command]
    log = work.parent / "program.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=work,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    with suppress(OSError):  # with whatever it has left running
        os.killpg(process.pid, signal.SIGKILL)
    return Run(process.wait(), log.read_text(errors="replace"), proxy.requests)
