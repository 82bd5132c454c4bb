"""What a case works with: one upstream environment, patched or not."""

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
from fixserve_compat.harness.spawner import Process, Spawner

if TYPE_CHECKING:
    from fixserve_compat.installs.environments import Environment

_CALL_TIMEOUT_SECONDS = 300
_PORT_TRIES = 3


class CallError(Exception):
    """A function raised inside the upstream's process, or ended it."""


class Lab:
    """`directory` is the scratch folder that every process of this lab starts in."""

    def __init__(
        self, environment: "Environment", spawner: Spawner, variables: Mapping[str, str]
    ) -> None:
        self.environment = environment
        self._spawner = spawner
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
        return "".join(process.log() for process in self._processes)

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        variables: Mapping[str, str] | None = None,
        seconds: float | None = _CALL_TIMEOUT_SECONDS,
    ) -> Any:
        """Run a module-level function in a fresh upstream process. Values travel as JSON."""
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
        """As `call`, but an error there comes back as its text."""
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
        `port_variable` also gets the port, for a server that would pass over the flag.
        """
        for remaining in reversed(range(_PORT_TRIES)):
            port = free_port()
            flags = [*map(str, arguments), "--port", str(port)]
            variables = {**(variables or {}), **dict.fromkeys(port_variable.split(), str(port))}
            if self.environment.binary or fresh or (gateway and self.patched):
                process, _ = self._start((), (), variables, [*self._program(), *flags])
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
        """As `call`, with every fix off."""
        options["variables"] = {**options.get("variables", {}), "FIXSERVE_DISABLE": "*"}
        return self.call(function, *arguments, **options)

    def without(self, fix_id: str) -> dict[str, str]:
        """The variables that turn off one more fix, where it would hide the fault of a case."""
        off = self._variables.get("FIXSERVE_DISABLE", "")
        return {"FIXSERVE_DISABLE": f"{off},{fix_id}"} if self.patched else {}

    @property
    def patched(self) -> bool:
        return "_FIXSERVE_WATCH" in self._variables

    def _program(self) -> list[str]:
        binary, name = self.environment.binary, self.environment.server.name
        if not self.patched:
            return (
                [binary] if binary else [self.environment.python, *self.environment.server.launch]
            )
        where = ("--binary", binary) if binary else ("--python", self.environment.python)
        return [sys.executable, "-m", "fixserve_cli", *where, name]

    def _start(
        self,
        call: Sequence[Any],
        launch: Sequence[str],
        variables: Mapping[str, str],
        command: Sequence[str] = (),
    ) -> tuple[Process, Path]:
        if command:  # the launch command activates the fixes itself
            variables = {"PYTHONPATH": "", **variables}
        stem = self.directory / f"process-{len(self._processes)}"
        job: dict[str, Any] = {
            "directory": str(self.directory),
            "log": f"{stem}.log",
            "result": f"{stem}.json",
            # Its prompt caches are its own, so that a new server is cold.
            "environment": {**self._variables, "FIXSERVE_CACHE_DIR": f"{stem}.cache", **variables},
            "homes": dict(map(_home_of, {__name__, *(f.__module__ for f in call[:1])})),
            "launch": launch,
            "command": command,
            "call": None,
        }
        if call:
            function, *arguments = call
            job["call"] = {
                "module": function.__module__,
                "name": function.__name__,
                "arguments": arguments,
            }
        self._processes.append(Process(self._spawner, job))
        return self._processes[-1], Path(job["result"])


def _home_of(module: str) -> tuple[str, str]:
    """A module's top-level package, and the folder to import that from."""
    file = Path(sys.modules[module].__file__ or "")
    depth = module.count(".") + (file.stem == "__init__")
    return module.partition(".")[0], str(file.parents[depth])
