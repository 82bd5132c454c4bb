"""Finds the Python that a server is installed for, from the server's command on PATH.

Homebrew, uv and pipx each give a tool an environment of its own, and put only a script on PATH.
The script is read and never run. A Python counts only once it says that it has the server.
"""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fixserve.errors import FixserveError
from fixserve.fix import Server
from fixserve.host.interpreter import installed_versions
from fixserve.records import logger

_PYTHON_NAME = re.compile(r"python[0-9.]*t?", re.IGNORECASE)
_PYTHON_COMMANDS = ("python3", "python")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::-([^}]*))?\}")
_SCRIPT_BYTES = 8192
_MAX_WRAPPERS = 4


@dataclass(frozen=True)
class Installation:
    """A Python that may have a server, and that server's `version` once it is known.

    `command` is the one on PATH that led to it, and `variables` are those that its wrapper sets.
    """

    python: str
    command: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    version: str = ""


def find_servers(servers: Iterable[Server], python: str | None) -> dict[str, Installation]:
    """Return the servers that are installed, by name.

    With a `python`, only that one is asked. Without, fixserve's own comes first, and then PATH.
    """
    servers = list(servers)
    first = python or sys.executable
    versions = installed_versions(first, servers)
    found = {
        name: Installation(first, version=version) for name, version in versions.items() if version
    }
    if python is not None:
        return found
    missing = [server for server in servers if server.launch and server.name not in found]
    return found | _find_on_path(missing)


def _find_on_path(servers: list[Server]) -> dict[str, Installation]:
    answers: dict[str, dict[str, str | None]] = {}
    found = {}
    for server in servers:
        for candidate in _candidates(server):
            key = f"{candidate.python} {candidate.variables}"
            if key not in answers:
                answers[key] = _versions_in(candidate, servers)
            if version := answers[key].get(server.name):
                found[server.name] = replace(candidate, version=version)
                break
    return found


def _versions_in(candidate: Installation, servers: list[Server]) -> dict[str, str | None]:
    if sys.platform == "darwin" and candidate.python == "/usr/bin/python3":
        return {}  # Apple's is 3.9, and running it may open a dialog that offers to install it
    try:
        return installed_versions(candidate.python, servers, candidate.variables)
    except FixserveError as error:
        if candidate.command != candidate.python:  # any machine may have an old python3
            logger.warning("fixserve: %s is passed over. %s", candidate.command, error)
        return {}


def _candidates(server: Server) -> Iterator[Installation]:
    """Yield the Pythons behind a server's commands on PATH, and then the shell's own Python."""
    # An empty or relative entry would let the current folder choose what runs.
    folders = list(dict.fromkeys(filter(os.path.isabs, os.get_exec_path())))
    for folder in folders:
        for name in server.commands:
            if command := shutil.which(name, path=folder):
                yield from _pythons_of(command, Installation("", command), _MAX_WRAPPERS)
    for name in _PYTHON_COMMANDS:
        if python := shutil.which(name, path=os.pathsep.join(folders)):
            yield Installation(python, python)
            return


def _pythons_of(program: str, known: Installation, wrappers: int) -> Iterator[Installation]:
    """Yield the Pythons that running a program may lead to, the likeliest first.

    At most this many `wrappers` are followed.
    """
    if not (os.path.isabs(program) and os.access(program, os.X_OK) and wrappers):
        return
    if _PYTHON_NAME.fullmatch(os.path.basename(program)):
        yield replace(known, python=program)  # following its link would leave the environment
        return
    for started, variables in _started_by(program):
        with_variables = replace(known, variables={**known.variables, **variables})
        yield from _pythons_of(started, with_variables, wrappers - 1)
    # A relocatable script uses the Python beside it. Beside a pyenv shim is a shim for Python.
    for folder in (Path(program).resolve().parent, Path(program).parent):
        if python := shutil.which(_PYTHON_COMMANDS[0], path=folder):
            yield replace(known, python=python)


def _started_by(script: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the programs that a script's `#!` line and `exec` lines name, with their variables."""
    try:
        with open(script, "rb") as file:
            first, *lines = os.fsdecode(file.read(_SCRIPT_BYTES)).split("\n")
    except OSError:
        return
    words = first[2:].split()
    if not (first.startswith("#!") and words):
        return
    if os.path.basename(words[0]) == "env":
        words = [shutil.which(word) or "" for word in words[1:] if not word.startswith("-")]
    if words and _PYTHON_NAME.fullmatch(os.path.basename(words[0])):
        yield words[0], {}
        return
    exported: dict[str, str] = {}
    for line in lines:
        with suppress(ValueError):  # the line is not a whole shell command
            words = shlex.split(line, comments=True)
            if words[:1] == ["export"]:
                exported |= _assignments(words)
            elif "exec" in words[:-1]:
                place = words.index("exec")
                yield _expanded(words[place + 1]), exported | _assignments(words[:place])


def _assignments(words: list[str]) -> dict[str, str]:
    """Return the `NAME=value` words whose value needs no more than variables expanded."""
    matches = filter(None, map(_ASSIGNMENT.fullmatch, words))
    values = {match[1]: _expanded(match[2]) for match in matches}
    return {name: value for name, value in values.items() if not re.search("[$`]", value)}


def _expanded(word: str) -> str:
    """Expand `$NAME`, `${NAME}` and `${NAME:-default}` as a shell does."""
    return _VARIABLE.sub(lambda use: os.environ.get(use[1] or use[2]) or use[3] or "", word)
