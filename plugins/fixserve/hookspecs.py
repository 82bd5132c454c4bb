"""The hooks that a plugin can implement."""

from collections.abc import Iterable
from typing import Any

import pluggy

from fixserve.call_format import CallFormat
from fixserve.fix import Fix, Server

hookspec = pluggy.HookspecMarker("fixserve")
hookimpl = pluggy.HookimplMarker("fixserve")


@hookspec
def fixserve_servers() -> Iterable[Server]:
    """Return the servers that this plugin adds."""
    raise NotImplementedError


@hookspec
def fixserve_fixes() -> Iterable[Fix]:
    """Return this plugin's fixes, in the order in which they apply."""
    raise NotImplementedError


@hookspec
def fixserve_call_formats() -> Iterable[CallFormat]:
    """Return more ways in which models write tool calls."""
    raise NotImplementedError


@hookspec
def fixserve_cases() -> Iterable[Any]:
    """Return `fixserve_compat.Case` objects. Never called inside a server."""
    raise NotImplementedError


@hookspec
def fixserve_upstreams() -> Iterable[Any]:
    """Return `fixserve_compat.Upstream` objects: releases for the matrix to run on."""
    raise NotImplementedError
