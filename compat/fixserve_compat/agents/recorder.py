"""A proxy between an agent and its server, which keeps what they say."""

import http.client
import json
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from fixserve.protocol.chunk import Chunk
from fixserve.protocol.events import Usage
from fixserve.protocol.request import dialect_of
from fixserve.protocol.sse import Splitter
from fixserve_compat import LiveServer
from fixserve_compat.agents.helper import merged_usage

_HOP_BY_HOP_HEADERS = ("connection", "transfer-encoding", "content-length")


@dataclass
class Recorded:
    """One request, with as much of its reply as has come."""

    path: str
    headers: dict[str, str]
    data: bytes
    status: int = 0
    reply: bytes = b""

    @property
    def body(self) -> Any:
        return json.loads(self.data or "{}")

    @property
    def usage(self) -> Usage:
        """The latest of each count in the reply."""
        dialect = dialect_of(self.path)
        splitter = Splitter()
        usage = Usage()
        for event in (*splitter.feed(self.reply), splitter.rest):
            usage = merged_usage(usage, Chunk.of(event, dialect).usage)
        return usage


@dataclass
class Recording:
    """The proxy listens on `port`, and on `socket` for a process in another network namespace."""

    socket: Path
    port: int = 0
    requests: list[Recorded] = field(default_factory=list)


@contextmanager
def recording(
    server: LiveServer, folder: Path, described_by: LiveServer | None = None
) -> Iterator[Recording]:
    """Run a recording proxy in front of a server.

    `connect` takes no bare server, so a patched twin that it is `described_by` may answer each GET.
    """
    result = Recording(folder / "proxy.sock")

    class Handler(BaseHTTPRequestHandler):
        def _pass_on(self) -> None:
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen = Recorded(self.path.partition("?")[0], dict(self.headers), data)
            result.requests.append(seen)
            asked = described_by if described_by and self.command == "GET" else server
            connection = asked.connection()
            with suppress(OSError, http.client.HTTPException):
                connection.request(self.command, self.path, data or None, dict(self.headers))
                self._copy(connection.getresponse(), seen)
            connection.close()

        def _copy(self, response: http.client.HTTPResponse, seen: Recorded) -> None:
            seen.status = response.status
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in _HOP_BY_HOP_HEADERS:
                    self.send_header(name, value)
            self.end_headers()
            while piece := response.read1():
                seen.reply += piece
                self.wfile.write(piece)

        do_GET = _pass_on  # noqa: N815
        do_POST = _pass_on  # noqa: N815
        do_HEAD = _pass_on  # noqa: N815
        do_DELETE = _pass_on  # noqa: N815
        do_OPTIONS = _pass_on  # noqa: N815

    by_port = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    by_socket = socketserver.ThreadingUnixStreamServer(str(result.socket), Handler)
    by_socket.daemon_threads = True
    result.port = by_port.server_port
    for proxy in (by_port, by_socket):
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield result
    finally:
        for proxy in (by_port, by_socket):
            proxy.shutdown()
            proxy.server_close()
        result.socket.unlink()
