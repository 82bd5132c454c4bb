"""Finds a native server's program."""

import os
import pkgutil
import shutil

from fixserve.errors import FixserveError
from fixserve.fix import Server
from fixserve.host.selection import UNKNOWN_VERSION


def find_binary(server: Server, chosen: str | None) -> str | None:
    """`chosen` is the program or its folder. Without it, PATH is searched."""
    if chosen is None:
        return shutil.which(server.program)
    path = os.path.expanduser(chosen)
    for candidate in (path, *(os.path.join(path, sub, server.program) for sub in ("", "bin"))):
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    raise FixserveError(f"No program at {chosen!r}. Give --binary the path of {server.program}.")


def binary_version(server: Server, binary: str) -> str:
    return pkgutil.resolve_name(server.backend).version_of(binary) or UNKNOWN_VERSION
