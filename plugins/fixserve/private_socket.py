"""Makes a Python server listen on a socket in its gateway's private folder, not on a port.

Any user of the machine could connect to a port.
"""

import logging
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fixserve.seam import Wrap

FOLDER_VARIABLE = "_FIXSERVE_PRIVATE_FOLDER"
PORT_VARIABLE = "_FIXSERVE_PRIVATE_PORT"
FILE_NAME = "child.sock"
# A file with a fix's id and this suffix tells the gateway that the fix's wraps are on.
MARK_SUFFIX = ".on"
_LISTEN_QUEUE_SIZE = 4096
_PEER = ("127.0.0.1", 0)


def private_folder() -> Path | None:
    """Return the gateway's private folder, or None in a process that no gateway started."""
    folder = os.environ.get(FOLDER_VARIABLE, "")
    return Path(folder) if os.path.isdir(folder) else None


def _socket_path_for(port: object) -> str | None:
    """Return the socket's path if `port` is the one that the gateway gave this server."""
    folder = private_folder()
    if folder is None or str(port) != os.environ[PORT_VARIABLE]:
        return None
    return str(folder / FILE_NAME)


def _hide_from_log(logger: str, address: str) -> None:
    """Drop the lines that name a private address, since users would try to connect to it."""
    logging.getLogger(logger).addFilter(lambda line: address not in line.getMessage())


def _configure_uvicorn(wrapped: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> None:
    if path := _socket_path_for(kwargs.get("port")):
        kwargs.update(uds=path, ssl_certfile=None, ssl_keyfile=None)  # TLS ends at the gateway
        _hide_from_log("uvicorn.error", path)
    wrapped(*args, **kwargs)


def _bind(wrapped: Callable[..., Any], server: Any, /) -> None:
    port = server.server_address[1]
    path = _socket_path_for(port)
    if path is None:
        wrapped()
        return
    _hide_from_log("", f"port {port}")
    server.socket.close()
    listener = socket.socket(socket.AF_UNIX)
    server.socket = listener
    listener.bind(path)
    server.request_queue_size = _LISTEN_QUEUE_SIZE
    # The handler logs its peer's host, and a Unix socket has none.
    server.get_request = lambda: (listener.accept()[0], _PEER)


FOR_UVICORN = Wrap("uvicorn.config:Config.__init__", _configure_uvicorn, parameters=("port", "uds"))
FOR_HTTP_SERVER = Wrap("http.server:HTTPServer.server_bind", _bind)
