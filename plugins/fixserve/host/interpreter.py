"""Asks questions of a Python that may not be this one."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from typing import Any

from fixserve.errors import FixserveError
from fixserve.fix import Server
from fixserve.host.selection import UNKNOWN_VERSION

# `-c` imports from the current folder, where any file could stand for a module. Python 3.10 does
# not know this variable, so a program also has to begin by taking that folder off its path.
SAFE_PATH = {"PYTHONSAFEPATH": "1"}
_PRELUDE = """
import sys
sys.path[:] = filter(None, sys.path)
import json
if sys.version_info < (3, 10):
    sys.exit("it is Python %d.%d, and fixserve needs 3.10 or newer" % sys.version_info[:2])
"""
_VERSIONS = """
from importlib import import_module, metadata, util

def version(distribution, app, unknown):
    if distribution:
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            pass
    if app and util.find_spec(app):  # it may be bundled, or run from its source
        return getattr(import_module(app), "__version__", unknown) if distribution else unknown

answer = [version(*names, sys.argv[2]) for names in json.loads(sys.argv[1])]
"""


def resolve_python(name: str) -> str:
    """Turn a command, a path or an environment's folder into an interpreter's path."""
    name = os.path.expanduser(name)
    candidates = [name, os.path.join(name, "bin", "python"), os.path.join(name, "bin", "python3")]
    for candidate in candidates:
        if found := shutil.which(candidate):
            # Following the link would leave the virtual environment.
            return os.path.abspath(found)
    raise FixserveError(f"No Python at {name!r}. Give an interpreter or an environment's folder.")


def ask(
    python: str, program: str, *arguments: str, variables: Mapping[str, str] | None = None
) -> Any:
    """Run `program` there, and return the value that it leaves in `answer`."""
    source = f"{_PRELUDE}{program}\nprint('\\n' + json.dumps(answer))"
    try:
        done = subprocess.run(
            [python, "-B", "-c", source, *arguments],
            env={**os.environ, **(variables or {}), **SAFE_PATH},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )
        if done.returncode == 0:
            return json.loads(done.stdout.splitlines()[-1])
        error_lines = done.stderr.strip().splitlines()
        cause = error_lines[-1] if error_lines else f"exit status {done.returncode}"
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
        cause = f"it did not answer as Python does ({type(error).__name__})"
    raise FixserveError(f"Cannot use {python}: {cause}. Name another with --python.")


def installed_versions(
    python: str, servers: Iterable[Server], variables: Mapping[str, str] | None = None
) -> dict[str, str | None]:
    """Return the version of each Python server in that interpreter, or None if it lacks it."""
    lookups: dict[str, tuple[str, str | None]] = {}
    for server in servers:
        if server.package:
            app_package = server.package.partition(".")[0] if server.app_pythons else None
            lookups[server.name] = (server.distribution, app_package)
    question = json.dumps(list(lookups.values()))
    versions = ask(python, _VERSIONS, question, UNKNOWN_VERSION, variables=variables)
    return dict(zip(lookups, versions, strict=True))
