"""Has a Python server listen on a socket in its gateway's private folder, in place of a port.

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
_BACKLOG = 4096
_PEER = ("127.0.0.1", 0)


def private_folder() -> Path | None:
    """None in a process that no gateway started."""
    return Path(folder) if os.path.isdir(folder := os.environ.get(FOLDER_VARIABLE, "")) else None


def _in_place_of(port: object) -> str | None:
    folder = private_folder()
    return str(folder / FILE_NAME) if folder and str(port) == os.environ[PORT_VARIABLE] else None


def _keep_quiet(logger: str, place: str) -> None:
    """The server would name it as the place to connect."""
    logging.getLogger(logger).addFilter(lambda line: place not in line.getMessage())


def _configure_uvicorn(wrapped: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> None:
    if path := _in_place_of(kwargs.get("port")):  # TLS ends at the gateway
        kwargs |= {"uds": path, "ssl_certfile": None, "ssl_keyfile": None}
        _keep_quiet("uvicorn.error", path)
    wrapped(*args, **kwargs)


def _bind(wrapped: Callable[..., Any], server: Any, /) -> None:
    if not (path := _in_place_of(server.server_address[1])):
        wrapped()
        return
    _keep_quiet("", f"port {server.server_address[1]}")
    server.socket.close()
    server.socket = listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    server.request_queue_size = _BACKLOG
    # The handler logs its peer's host, and a Unix socket has none.
    server.get_request = lambda: (listener.accept()[0], _PEER)


FOR_UVICORN = Wrap("uvicorn.config:Config.__init__", _configure_uvicorn, parameters=("port", "uds"))
FOR_HTTP_SERVER = Wrap("http.server:HTTPServer.server_bind", _bind)
