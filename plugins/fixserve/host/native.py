"""Finds a native server's program."""

import os
import pkgutil
import shutil

from fixserve.errors import FixserveError
from fixserve.fix import Server
from fixserve.host.selection import UNKNOWN_VERSION


def find_binary(server: Server, chosen: str | None) -> str | None:
    """Return the program's path. `chosen` is the program or its folder, or None for PATH."""
    if chosen is None:
        return shutil.which(server.program)
    path = os.path.expanduser(chosen)
    candidates = (
        path,
        os.path.join(path, server.program),
        os.path.join(path, "bin", server.program),
    )
    for candidate in candidates:
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    raise FixserveError(f"No program at {chosen!r}. Give --binary the path of {server.program}.")


def binary_version(server: Server, binary: str) -> str:
    return pkgutil.resolve_name(server.backend).version_of(binary) or UNKNOWN_VERSION
