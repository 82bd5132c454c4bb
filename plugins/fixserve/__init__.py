"""The plugin host and public API of fixserve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fixserve.errors import ApiError, FixserveError, RequestError
from fixserve.events import record
from fixserve.fix import Fix, Seam, Server, Wrap
from fixserve.request_hooks import Request, ServerFacts

if TYPE_CHECKING:
    from fixserve.activation import activate, deactivate, status
    from fixserve.hookspecs import hookimpl

__version__ = "0.1.0"

__all__ = [
    "ApiError",
    "Fix",
    "FixserveError",
    "Request",
    "RequestError",
    "Seam",
    "Server",
    "ServerFacts",
    "Wrap",
    "activate",
    "deactivate",
    "hookimpl",
    "record",
    "status",
]

# These names bring in pluggy or wrapt, which are slow to import.
_LAZY = {
    "activate": "fixserve.activation",
    "deactivate": "fixserve.activation",
    "status": "fixserve.activation",
    "hookimpl": "fixserve.hookspecs",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fixserve' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
