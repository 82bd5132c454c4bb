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
    "CallFormat",
    "Fix",
    "ModuleFix",
    "Server",
    "activate",
    "deactivate",
    "hookimpl",
    "status",
]
__all__ += ["Chunk", "Exchange", "ReplyEditor", "Request", "ServerFacts", "current_exchange"]
__all__ += ["Changes", "Namespace", "Proceed", "Scoped", "Seam", "Wrap", "attached", "temporarily"]
__all__ += ["ApiError", "FixserveError", "RequestError", "record", "refusal", "set_note"]

# These names bring in pluggy or wrapt, which are slow to import.
_LAZY = dict.fromkeys(("activate", "deactivate", "status"), "fixserve.host.activation")
_LAZY["hookimpl"] = "fixserve.hookspecs"


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'fixserve' has no attribute {name!r}")
