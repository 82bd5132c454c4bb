"""Starts and stops processes in an upstream's environment, through `worker.py`."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fixserve_compat.installs.mlx_kernels import search_path

# What Python prints when a thread dies.
THREAD_DIED = b"Exception in thread"


def plain_environment() -> dict[str, str]:
    """Return this process's variables, with fixserve off even where it is enabled for good."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("FIXSERVE_", "_FIXSERVE_")) and name != "PYTHONPATH"
    }
    return inherited | {
        "FIXSERVE_DISABLE": "*",
        "GGML_NO_BACKTRACE": "1",  # it would start a debugger on each abort
        "PATH": search_path(),
        "PYTHONUNBUFFERED": "1",
        "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    }


@dataclass(frozen=True)
class Preload:
    """Modules that a worker imports before it forks, and more folders to look for them in."""

    modules: Sequence[str]
    lent_paths: Sequence[str] = ()


class Spawner:
    """The client of one worker process, which starts with the first job."""

    def __init__(self, python: str, variables: dict[str, str], *preloads: Preload) -> None:
        # On macOS a fork is unsafe once system frameworks may have been loaded.
        imports = [asdict(preload) for preload in preloads] if sys.platform == "linux" else []
        self._command = [python, str(Path(__file__).with_name("worker.py")), json.dumps(imports)]
        self._variables = variables
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[str] | None = None

    def ask(self, command: str, argument: object) -> Any:
        """Send the worker the command "start", "poll" or "kill", and return its answer."""
        with self._lock:
            if self._worker is None:
                self._worker = self._start_worker()
            assert self._worker.stdin is not None
            assert self._worker.stdout is not None
            print(json.dumps([command, argument]), file=self._worker.stdin, flush=True)
            line = self._worker.stdout.readline()
            if not line:
                raise RuntimeError("the worker process ended")
            return json.loads(line)

    def close(self) -> None:
        with self._lock:
            if self._worker is not None and self._worker.returncode is None:
                self._worker.communicate()

    def _start_worker(self) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._variables,
            text=True,
            start_new_session=True,
        )


@dataclass(frozen=True)
class Spawners:
    """The workers of one upstream environment.

    The `plain` one has never imported fixserve. The `patched` one has imported it too, and
    activates nothing. The `gateway` one runs in fixserve's own Python, and has imported the launch
    command. Without it, each gateway is started by its command.
    """

    plain: Spawner
    patched: Spawner
    gateway: Spawner | None

    def close(self) -> None:
        for spawner in (self.plain, self.patched, self.gateway):
            if spawner is not None:
                spawner.close()


class Process:
    """A job that the worker has started."""

    def __init__(self, spawner: Spawner, job: dict[str, Any]) -> None:
        self._spawner = spawner
        self._log = Path(job["log"])
        self._lock = threading.Lock()
        self._status: int | None = None
        self._searched = 0
        self._has_lost_a_thread = False
        self.pid: int = spawner.ask("start", job)

    def poll(self) -> int | None:
        """Return the exit status, which is negative for a signal, or None while the job runs."""
        return self._ask_unless_ended("poll")

    def kill(self) -> None:
        self._ask_unless_ended("kill")

    def log(self) -> str:
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def has_lost_a_thread(self) -> bool:
        """Return whether the log says that a thread has died.

        Only the new part is read, because this is asked often and a soak's log grows to many MB.
        """
        if not self._has_lost_a_thread and self._log.exists():
            with self._log.open("rb") as log:
                log.seek(max(self._searched - len(THREAD_DIED), 0))
                self._has_lost_a_thread = THREAD_DIED in log.read()
                self._searched = log.tell()
        return self._has_lost_a_thread

    def _ask_unless_ended(self, command: str) -> int | None:
        with self._lock:
            if self._status is None:
                self._status = self._spawner.ask(command, self.pid)
            return self._status
