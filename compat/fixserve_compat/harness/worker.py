"""Runs in the upstream's Python, as a script: starts each job in a fresh fork.

Importing transformers takes longer than most cases, so it is done once, before any fork.
Neither the server's package nor fixserve is imported until a job does so itself.
"""

import gc
import json
import os
import platform
import runpy
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _CaseFinder:
    """Finds the packages of cases, which are not installed in this environment."""

    def __init__(self, homes: dict[str, str]) -> None:
        self._homes = homes

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._homes[name]]) if name in self._homes else None


def _enter(job: dict[str, Any]) -> None:
    os.setsid()
    os.chdir(job["directory"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(job["environment"])
    if command := job["command"]:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(command[0], command)
    if "_FIXSERVE_WATCH" in os.environ:
        # What the interpreter does with PYTHONPATH when it starts.
        sys.path.insert(0, os.environ["PYTHONPATH"].split(os.pathsep)[0])
        sys.modules.pop("sitecustomize", None)
        import_module("sitecustomize")
    sys.meta_path.insert(0, _CaseFinder(job["homes"]))


def _run(job: dict[str, Any]) -> None:
    if call := job["call"]:
        function = getattr(import_module(call["module"]), call["name"])
        try:
            outcome = {"value": function(*call["arguments"])}
        except Exception as error:
            if job["launch"]:
                raise
            traceback.print_exc()
            outcome = {"error": f"{type(error).__name__}: {error}"}
        with open(job["result"], "w") as file:
            json.dump(outcome, file)
    if launch := job["launch"]:
        sys.argv = launch[1:] if launch[0] == "-m" else launch
        if launch[0] == "-m":
            runpy.run_module(launch[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(launch[0], run_name="__main__")


def _fork(job: dict[str, Any]) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        _enter(job)
        _run(job)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # a job that has only just started has no group yet
        with suppress(OSError):
            kill(pid, signal.SIGKILL)


def main() -> None:
    del sys.path[0]  # this folder has subfolders named after the servers
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in sys.argv[1:]:
        with suppress(ImportError):
            import_module(module)
    platform.platform()  # mlx-lm asks on each start, and the first answer takes a process
    gc.freeze()
    running: set[int] = set()
    try:
        for line in sys.stdin:
            command, argument = json.loads(line)
            answer: int | None = None
            if command == "start":
                running.add(answer := _fork(argument))
            else:
                if command == "kill":
                    _kill(argument)
                pid, status = os.waitpid(argument, 0 if command == "kill" else os.WNOHANG)
                if pid:
                    running.discard(pid)
                    answer = os.waitstatus_to_exitcode(status)
            print(json.dumps(answer), file=answers, flush=True)
    finally:  # also when the parent was killed, which closes the pipe
        for pid in running:
            _kill(pid)


if __name__ == "__main__":
    main()
