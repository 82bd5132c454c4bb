"""The plugin host and public API of fixserve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fixserve.call_format import CallFormat
from fixserve.errors import ApiError, FixserveError, RequestError
from fixserve.fix import Fix, Server
from fixserve.module_fix import ModuleFix
from fixserve.protocol.chunk import Chunk
from fixserve.protocol.request import Request
from fixserve.records import record, refusal, set_note
from fixserve.seam import Changes, Proceed, Seam, Wrap
from fixserve.serving.pipeline import Exchange, ReplyEditor, ServerFacts, current_exchange
from fixserve.upstream import Namespace, Scoped, attached, temporarily
from fixserve.version import __version__ as __version__

if TYPE_CHECKING:
    from fixserve.hookspecs import hookimpl
    from fixserve.host.activation import activate, deactivate, status

__all__ = [
    "ApiError",
    "CallFormat",
    "Changes",
    "Chunk",
    "Exchange",
    "Fix",
    "FixserveError",
    "ModuleFix",
    "Namespace",
    "Proceed",
    "ReplyEditor",
    "Request",
    "RequestError",
    "Scoped",
    "Seam",
    "Server",
    "ServerFacts",
    "Wrap",
    "activate",
    "attached",
    "current_exchange",
    "deactivate",
    "hookimpl",
    "record",
    "refusal",
    "set_note",
    "status",
    "temporarily",
]

# These names bring in pluggy or wrapt, which are slow to import.
_LAZY = {
    "activate": "fixserve.host.activation",
    "deactivate": "fixserve.host.activation",
    "status": "fixserve.host.activation",
    "hookimpl": "fixserve.hookspecs",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'fixserve' has no attribute {name!r}")
