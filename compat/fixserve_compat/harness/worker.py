"""Runs in the upstream's Python, as a script: starts each job in a fresh fork.

Importing transformers takes longer than most cases, so it is done once, before any fork.
The server's package is never imported until a job does so itself, since that import is what
activates the fixes. The one argument is a list of `spawner.Preload`, as JSON.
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

    def __init__(self, import_roots: dict[str, str]) -> None:
        self._import_roots = import_roots

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._import_roots:
            return None
        return PathFinder.find_spec(name, [self._import_roots[name]])


def _enter(job: dict[str, Any]) -> None:
    """Give the fork the job's folder, log and variables. A job with a command executes it here."""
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
    if "_FIXSERVE_WATCH" in os.environ and os.environ["PYTHONPATH"]:
        # What the interpreter does with PYTHONPATH when it starts.
        sys.path.insert(0, os.environ["PYTHONPATH"].split(os.pathsep)[0])
        sys.modules.pop("sitecustomize", None)
        import_module("sitecustomize")
    sys.meta_path.insert(0, _CaseFinder(job["import_roots"]))


def _call(job: dict[str, Any]) -> None:
    """Call the job's function, and write its result or its error to the job's file."""
    call = job["call"]
    function = getattr(import_module(call["module"]), call["name"])
    try:
        outcome = {"value": function(*call["arguments"])}
    except Exception as error:
        if job["launch"]:  # A server must not start without its preparation.
            raise
        traceback.print_exc()
        outcome = {"error": f"{type(error).__name__}: {error}"}
    with open(job["result"], "w") as file:
        json.dump(outcome, file)


def _launch(arguments: list[str]) -> None:
    """Run a module or a script, as `python` would with these arguments."""
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def _status_of(request: SystemExit) -> int:
    """Return the status that the interpreter would exit with, and print what it would."""
    if request.code is None or isinstance(request.code, int):
        return request.code or 0
    print(request.code, file=sys.stderr)
    return 1


def _fork(job: dict[str, Any]) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        _enter(job)
        if job["call"]:
            _call(job)
        if job["launch"]:
            _launch(job["launch"])
        status = 0
    except SystemExit as request:
        status = _status_of(request)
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


def _answer(command: str, argument: Any, running: set[int]) -> int | None:
    """Carry out a command. Return a new job's pid, an exit status, or None while a job runs."""
    if command == "start":
        pid = _fork(argument)
        running.add(pid)
        return pid
    if command == "kill":
        _kill(argument)
        pid, status = os.waitpid(argument, 0)
    else:
        pid, status = os.waitpid(argument, os.WNOHANG)
    if not pid:
        return None
    running.discard(pid)
    return os.waitstatus_to_exitcode(status)


def _preload(modules: list[str], lent_paths: list[str]) -> None:
    """Import modules for all jobs. `lent_paths` are searched last, and only for this."""
    own_paths = list(sys.path)
    sys.path += lent_paths
    for module in modules:
        with suppress(ImportError):
            import_module(module)
    sys.path[:] = own_paths


def main() -> None:
    del sys.path[0]  # The modules of this folder must not shadow an upstream's.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.disable()
    for preload in json.loads(sys.argv[1]):
        _preload(**preload)
    platform.platform()  # mlx-lm asks on each start, and the first answer takes a process
    gc.freeze()
    gc.enable()
    running: set[int] = set()
    try:
        for line in sys.stdin:
            command, argument = json.loads(line)
            answer = _answer(command, argument, running)
            print(json.dumps(answer), file=answers, flush=True)
    finally:  # also when the parent was killed, which closes the pipe
        for pid in running:
            _kill(pid)


if __name__ == "__main__":
    main()
