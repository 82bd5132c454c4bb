"""An HTTP client for a server under test. It reports what happened and never hangs."""

import http.client
import json
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from fixserve_compat.harness.spawner import Process

_GRACE_SECONDS = 0.3


@dataclass
class Reply:
    """`events` holds the JSON body, or each event of a stream. `broken` says why it ended early."""

    status: int | None = None
    events: list[Any] = field(default_factory=list)
    broken: str | None = None
    software: str = ""

    @property
    def error(self) -> Any:
        return next((e["error"] for e in self.events if isinstance(e, dict) and "error" in e), None)

    @property
    def choices(self) -> list[dict[str, Any]]:
        return [c for e in self.events if isinstance(e, dict) for c in e.get("choices", ())]

    @property
    def ok(self) -> bool:
        finished = any(choice.get("finish_reason") for choice in self.choices)
        return self.status == 200 and finished and not self.error and not self.broken

    @property
    def text(self) -> str:
        parts = (
            c.get("message") or c.get("delta") or {"content": c.get("text")} for c in self.choices
        )
        fields = ("reasoning_content", "content")
        return "".join(part.get(name) or "" for part in parts for name in fields)

    @property
    def logprobs(self) -> list[dict[str, Any]]:
        return [e for c in self.choices for e in (c.get("logprobs") or {}).get("content") or ()]

    @property
    def tokens(self) -> list[int | None]:
        return [entry.get("id") for entry in self.logprobs]

    @property
    def usage(self) -> dict[str, Any]:
        usages = (e["usage"] for e in self.events if isinstance(e, dict) and e.get("usage"))
        return next(usages, {})

    @property
    def cached_tokens(self) -> int | None:
        count: int | None = (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return count

    @property
    def has_openai_error(self) -> bool:
        shape = {"message", "type", "param", "code"}
        return isinstance(self.error, dict) and self.error.keys() == shape

    def __str__(self) -> str:
        parts = [
            f"HTTP {self.status}" if self.status else "no reply",
            repr(self.text[:160]) if self.choices else "",
            json.dumps(self.error)[:300] if self.error else "",
            f"({self.broken})" if self.broken else "",
        ]
        return " ".join(filter(None, parts))


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


class LiveServer:
    """One with a `unix_socket` is reached there."""

    unix_socket: str | None = None

    def __init__(self, port: int, process: Process | None = None, timeout: float = 90) -> None:
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.process = process
        self.timeout = timeout
        self.headers = {"Content-Type": "application/json"}

    @classmethod
    def at(cls, url: str, timeout: float) -> "LiveServer":
        """A server that somebody else has started."""
        server = cls(0, None, timeout)
        server.url = url
        return server

    def connection(self) -> http.client.HTTPConnection:
        if self.unix_socket:
            return _UnixConnection(self.unix_socket, self.timeout)
        url = urlsplit(self.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        return kind(url.netloc, timeout=self.timeout)

    def complete(self, prompt: Any, **body: Any) -> Reply:
        return self.post("/v1/completions", {"prompt": prompt, **body})

    def chat(self, messages: Any, **body: Any) -> Reply:
        return self.post("/v1/chat/completions", {"messages": messages, **body})

    def get(self, path: str) -> Reply:
        return self._request("GET", path, None, None)

    def post(
        self,
        path: str,
        body: Mapping[str, Any] | bytes,
        on_event: Callable[[], object] | None = None,
    ) -> Reply:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self._request("POST", path, data, on_event)

    def _request(
        self, method: str, path: str, data: bytes | None, on_event: Callable[[], object] | None
    ) -> Reply:
        reply, done = Reply(), threading.Event()
        connection = self.connection()
        try:
            connection.request(method, urlsplit(self.url).path + path, data, self.headers)
            arguments = (connection.sock, reply, done)
            threading.Thread(target=self._give_up_if_dead, args=arguments, daemon=True).start()
            with connection.getresponse() as response:
                reply.status, reply.software = response.status, response.getheader("Server", "")
                _read_events(response, reply, on_event)
        except (OSError, http.client.HTTPException) as error:
            reply.broken = reply.broken or f"{type(error).__name__}: {error}"
        finally:
            done.set()
            connection.close()
        if reply.broken and self.process and (status := self.process.poll()) is not None:
            reply.broken = f"the server's process ended with status {status}"
        return reply

    def _give_up_if_dead(self, sock: socket.socket, reply: Reply, done: threading.Event) -> None:
        while self.process and not done.wait(_GRACE_SECONDS):
            if self.process.has_lost_a_thread() and not done.wait(_GRACE_SECONDS):
                reply.broken = "hangs: a thread of the server died"
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
                return

    def wait_until_ready(self, path: str | None = "/health") -> None:
        """Wait for 200 at `path`, or with None for any answer."""
        deadline = time.monotonic() + self.timeout
        while (status := self.get(path or "/").status) != 200 and (path or status is None):
            if (self.process and self.process.poll() is not None) or time.monotonic() > deadline:
                log = self.process.log()[-1500:] if self.process else ""
                raise RuntimeError(f"the server did not start:\n{log}")
            time.sleep(0.02)


def _read_events(
    response: http.client.HTTPResponse, reply: Reply, on_event: Callable[[], object] | None
) -> None:
    streamed = "event-stream" in response.getheader("Content-Type", "")
    events = (line[5:] for line in response if line.startswith(b"data:"))
    for data in events if streamed else [response.read()]:
        try:
            reply.events.append(json.loads(data))
        except ValueError:
            reply.events.append(data.decode(errors="replace").strip())
        if on_event:
            on_event()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
