"""Runs a case's servers and functions in one upstream environment, patched or unpatched."""

import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fixserve_compat.harness.live import LiveServer, free_port
from fixserve_compat.harness.spawner import Process, Spawner, Spawners

if TYPE_CHECKING:
    from fixserve_compat.installs.environments import Environment

_CALL_TIMEOUT_SECONDS = 300
_PORT_TRIES = 3
# A fork would not see variables with these prefixes, which only a starting process reads.
_READ_AT_START = ("PYTHON", "LD_", "DYLD_", "MALLOC_")
# A fix reads these when it is imported, so the job has to import the fixes itself.
_READ_ON_IMPORT = {"MLX_VLM_MAX_TOKENS"}


class CallError(Exception):
    """A function raised inside the upstream's process, or ended it."""


class Lab:
    """Starts processes in an upstream's environment, and kills them all when it is closed.

    `directory` is the scratch folder that each of them starts in.
    """

    def __init__(
        self, environment: "Environment", spawners: Spawners, variables: Mapping[str, str]
    ) -> None:
        self.environment = environment
        self._spawners = spawners
        self._variables = variables
        # A killed gateway's child may write for a moment longer.
        self._scratch = tempfile.TemporaryDirectory(prefix="fixserve-", ignore_cleanup_errors=True)
        self._processes: list[Process] = []
        self.directory = Path(self._scratch.name).resolve()  # on macOS, /var is a link

    def __enter__(self) -> "Lab":
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.kill()
        self._scratch.cleanup()

    def log(self) -> str:
        """Return the output of all processes that this lab has started."""
        return "".join(process.log() for process in self._processes)

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        variables: Mapping[str, str] | None = None,
        seconds: float | None = _CALL_TIMEOUT_SECONDS,
    ) -> Any:
        """Run a module-level function in a fresh upstream process, and return its result.

        The arguments and the result travel as JSON.
        """
        process, result = self._start((function, *arguments), (), variables or {})
        deadline = time.monotonic() + (seconds or math.inf)
        while (status := process.poll()) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{function.__name__} ran for over {seconds} s")
            time.sleep(0.01)
        if status < 0:
            raise CallError(f"the process was killed by signal {-status}")
        if status:
            raise RuntimeError(f"{function.__name__} could not run:\n{process.log()[-1500:]}")
        outcome = json.loads(result.read_text())
        if "error" in outcome:
            raise CallError(outcome["error"])
        return outcome["value"]

    def attempt(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Do what `call` does, but return the text of an error instead of raising it."""
        try:
            return self.call(function, *arguments, **options)
        except CallError as error:
            return str(error)

    @contextmanager
    def serve(
        self,
        *arguments: object,
        prepare: Sequence[Any] = (),
        variables: Mapping[str, str] | None = None,
        ready: str | None = "/health",
        gateway: bool = False,
        fresh: bool = False,
        seconds: float = 90,
        launch: Sequence[str] = (),
        port_variable: str = "",
    ) -> Iterator[LiveServer]:
        """Start the real server with its own flags, plus `--port`.

        `prepare` is a module-level function and its arguments, run in that process first.
        With `gateway`, a patched lab starts it by the launch command, as it does a native server.
        `seconds` is how long its start, or a reply, may take.
        With `fresh`, either lab starts it by its command, and not as a fork with imports made.
        `launch` starts an app, which has no launch command.
        `port_variable` also gets the port, for a server that would ignore the flag.
        """
        variables = dict(variables or {})
        for remaining in reversed(range(_PORT_TRIES)):
            port = free_port()
            flags = [*map(str, arguments), "--port", str(port)]
            if port_variable:
                variables[port_variable] = str(port)
            if self.environment.binary or fresh or (gateway and self.patched):
                process = self._start_program(flags, variables, fresh=fresh)
            else:
                command = [*(launch or self.environment.server.launch), *flags]
                process, _ = self._start(prepare, command, variables)
            server = LiveServer(port, process, seconds)
            try:
                server.wait_until_ready(ready)
                break
            except RuntimeError:
                if not remaining or "already in use" not in process.log():
                    raise
        try:
            yield server
        finally:
            process.kill()

    def unpatched_call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Do what `call` does, with every fix turned off."""
        options["variables"] = {**options.get("variables", {}), "FIXSERVE_DISABLE": "*"}
        return self.call(function, *arguments, **options)

    def without(self, fix_id: str) -> dict[str, str]:
        """Return the variables that turn off one more fix, which would hide a case's fault."""
        if not self.patched:
            return {}
        disabled = self._variables.get("FIXSERVE_DISABLE", "")
        return {"FIXSERVE_DISABLE": f"{disabled},{fix_id}"}

    @property
    def patched(self) -> bool:
        return "_FIXSERVE_WATCH" in self._variables

    def _program(self) -> list[str]:
        """Return the command that a user would type to start the server."""
        environment = self.environment
        if not self.patched:
            if environment.binary:
                return [environment.binary]
            return [environment.python, *environment.server.launch]
        if environment.binary:
            where = ["--binary", environment.binary]
        else:
            where = ["--python", environment.python]
        return [sys.executable, "-m", "fixserve_cli", *where, environment.server.name]

    def _start_program(
        self, flags: Sequence[str], variables: Mapping[str, str], *, fresh: bool
    ) -> Process:
        """Start the server as a user would. The launch command is a fork where it can be one."""
        command = [*self._program(), *flags]
        needs_own_start = fresh or any(name.startswith(_READ_AT_START) for name in variables)
        variables = {"PYTHONPATH": "", **variables}  # the launch command activates the fixes itself
        gateways = self._spawners.gateway
        if self.patched and gateways is not None and not needs_own_start:
            return self._start((), command[1:], variables, spawner=gateways)[0]
        # The gateways' worker starts quickest, and a command gains nothing from any imports.
        return self._start((), (), variables, command, spawner=gateways)[0]

    def _start(
        self,
        call: Sequence[Any],
        launch: Sequence[str],
        variables: Mapping[str, str],
        command: Sequence[str] = (),
        spawner: Spawner | None = None,
    ) -> tuple[Process, Path]:
        """Start a job in a worker, and return its process and the file for its result.

        The job executes `command` if there is one. Otherwise it makes the `call`, which is a
        function and its arguments, and then runs the module or script in `launch`.
        """
        stem = self.directory / f"process-{len(self._processes)}"
        job: dict[str, Any] = {
            "directory": str(self.directory),
            "log": f"{stem}.log",
            "result": f"{stem}.json",
            # Its prompt caches are its own, so that a new server is cold.
            "environment": {**self._variables, "FIXSERVE_CACHE_DIR": f"{stem}.cache", **variables},
            "import_roots": _import_root_of(__name__),
            "launch": launch,
            "command": command,
            "call": None,
        }
        if call:
            function, *arguments = call
            job["import_roots"].update(_import_root_of(function.__module__))
            job["call"] = {
                "module": function.__module__,
                "name": function.__name__,
                "arguments": arguments,
            }
        process = Process(spawner or self._spawner_for(job["environment"]), job)
        self._processes.append(process)
        return process, Path(job["result"])

    def _spawner_for(self, variables: Mapping[str, str]) -> Spawner:
        activates = self.patched and variables.get("FIXSERVE_DISABLE") != "*"
        if activates and _READ_ON_IMPORT.isdisjoint(variables):
            return self._spawners.patched
        return self._spawners.plain


def _import_root_of(module: str) -> dict[str, str]:
    """Map a module's top-level package to the folder that it is imported from."""
    file = Path(sys.modules[module].__file__ or "")
    depth = module.count(".")
    if file.stem == "__init__":
        depth += 1
    return {module.partition(".")[0]: str(file.parents[depth])}
