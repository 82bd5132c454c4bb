"""An HTTP client for a server under test. It reports what happened and never hangs."""

import http.client
import json
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from fixserve_compat.harness.spawner import Process

_GRACE_SECONDS = 0.3
_READY_POLL_SECONDS = 0.03


@dataclass
class Reply:
    """Holds what a client received for one request.

    `events` holds the JSON body, or each event of a stream. `broken` says why it ended early.
    """

    status: int | None = None
    events: list[Any] = field(default_factory=list)
    broken: str | None = None
    software: str = ""

    @property
    def _objects(self) -> list[dict[str, Any]]:
        return [event for event in self.events if isinstance(event, dict)]

    @property
    def error(self) -> Any:
        return next((event["error"] for event in self._objects if "error" in event), None)

    @property
    def choices(self) -> list[dict[str, Any]]:
        return [choice for event in self._objects for choice in event.get("choices", ())]

    @property
    def ok(self) -> bool:
        """Return whether the reply came to its end with status 200 and no error."""
        finished = any(choice.get("finish_reason") for choice in self.choices)
        return self.status == 200 and finished and not self.error and not self.broken

    @property
    def text(self) -> str:
        """Return the reasoning and the content of all choices, in the order of their arrival."""
        pieces = []
        for choice in self.choices:
            message = message_of(choice)
            pieces.append(message.get("reasoning_content") or "")
            pieces.append(message.get("content") or "")
        return "".join(pieces)

    @property
    def logprobs(self) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []
        for choice in self.choices:
            logprobs = choice.get("logprobs") or {}
            entries += logprobs.get("content") or ()
        return entries

    @property
    def tokens(self) -> list[int | None]:
        return [entry.get("id") for entry in self.logprobs]

    @property
    def usage(self) -> dict[str, Any]:
        return next((event["usage"] for event in self._objects if event.get("usage")), {})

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


def message_of(choice: dict[str, Any]) -> dict[str, Any]:
    """Return a choice's message or delta. The text of a completion becomes its content."""
    return choice.get("message") or choice.get("delta") or {"content": choice.get("text")}


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


class LiveServer:
    """The client of a running server. If `unix_socket` is set, it connects there."""

    unix_socket: str | None = None

    def __init__(self, port: int, process: Process | None = None, timeout: float = 90) -> None:
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.process = process
        self.timeout = timeout
        self.headers = {"Content-Type": "application/json"}

    @classmethod
    def at(cls, url: str, timeout: float) -> "LiveServer":
        """Return the client of a server that somebody else has started."""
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
        reply = Reply()
        done = threading.Event()
        connection = self.connection()
        try:
            connection.request(method, urlsplit(self.url).path + path, data, self.headers)
            arguments = (connection.sock, reply, done)
            threading.Thread(target=self._give_up_if_dead, args=arguments, daemon=True).start()
            with connection.getresponse() as response:
                reply.status = response.status
                reply.software = response.getheader("Server", "")
                _read_events(response, reply, on_event)
        except (OSError, http.client.HTTPException) as error:
            reply.broken = reply.broken or f"{type(error).__name__}: {error}"
        finally:
            done.set()
            connection.close()
        if reply.broken and self.process:
            status = self.process.poll()
            if status is not None:
                reply.broken = f"the server's process ended with status {status}"
        return reply

    def _give_up_if_dead(self, sock: socket.socket, reply: Reply, done: threading.Event) -> None:
        """Cut the connection once a thread of the server has died, since no reply will come."""
        while self.process and not done.wait(_GRACE_SECONDS):
            if self.process.has_lost_a_thread() and not done.wait(_GRACE_SECONDS):
                reply.broken = "hangs: a thread of the server died"
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
                return

    def wait_until_ready(self, path: str | None = "/health") -> None:
        """Wait until `path` answers with 200. With None, wait for any answer."""
        deadline = time.monotonic() + self.timeout
        while not self._is_ready(path):
            has_ended = self.process is not None and self.process.poll() is not None
            if has_ended or time.monotonic() > deadline:
                log = self.process.log()[-1500:] if self.process else ""
                raise RuntimeError(f"the server did not start:\n{log}")
            time.sleep(_READY_POLL_SECONDS)

    def _is_ready(self, path: str | None) -> bool:
        if path:
            return self.get(path).status == 200
        return self.get("/").status is not None


def _read_events(
    response: http.client.HTTPResponse, reply: Reply, on_event: Callable[[], object] | None
) -> None:
    events: Iterable[bytes]
    if "event-stream" in response.getheader("Content-Type", ""):
        events = (line.removeprefix(b"data:") for line in response if line.startswith(b"data:"))
    else:
        events = [response.read()]
    for data in events:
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
