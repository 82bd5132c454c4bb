"""The plugin host and public API of fixserve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fixserve.errors import ApiError, FixserveError, RequestError
from fixserve.events import record
from fixserve.fix import Fix, Server
from fixserve.moved import MOVED_MODULES
from fixserve.protocol.chunk import Chunk
from fixserve.protocol.request import Request
from fixserve.seam import Seam, Wrap
from fixserve.serving.pipeline import Exchange, ReplyEditor, ServerFacts
from fixserve.version import __version__ as __version__

if TYPE_CHECKING:
    from fixserve.hookspecs import hookimpl
    from fixserve.host.activation import activate, deactivate, status

__all__ = [
    "ApiError",
    "Chunk",
    "Exchange",
    "Fix",
    "FixserveError",
    "ReplyEditor",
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
_LAZY = dict.fromkeys(("activate", "deactivate", "status"), "fixserve.host.activation")
_LAZY["hookimpl"] = "fixserve.hookspecs"

# A package takes its name here when it is first imported, and `status` is a function.
import_module("fixserve.status")
globals().pop("status", None)


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    if name in MOVED_MODULES:
        return import_module(f"fixserve.{name}")
    raise AttributeError(f"module 'fixserve' has no attribute {name!r}")
