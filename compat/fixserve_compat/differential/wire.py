"""Writes a request byte for byte, in one of the manners that HTTP allows."""

import gzip
import http.client
import json
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from fixserve_compat.differential.answers import Answer, read_answer

KEY = "sesame"
_JSON = "Content-Type: application/json"
_ORIGIN = "Origin: http://app.test"
_TIMEOUT_SECONDS = 30


def _plain_json(body: Any) -> bytes:
    return json.dumps(body).encode()


def _gzipped_json(body: Any) -> bytes:
    return gzip.compress(_plain_json(body))


def _indented_json(body: Any) -> bytes:
    text = json.dumps(body, indent=1, ensure_ascii=False)
    return f"\n{text}\r\n".encode(errors="backslashreplace")


def _in_two_chunks(data: bytes) -> bytes:
    pieces = [piece for piece in (data[:7], data[7:]) if piece]
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in [*pieces, b""])


@dataclass(frozen=True)
class Manner:
    """One way to write a request: its headers, request line, encoding and API key."""

    headers: tuple[str, ...] = (_JSON,)
    line: str = "{method} {path} HTTP/1.1"
    encode: Callable[[Any], bytes] = _plain_json
    chunked: bool = False
    key: str = f"Authorization: Bearer {KEY}"


MANNERS = {
    "plain": Manner(),
    "in chunks": Manner(chunked=True),
    "HTTP/1.0": Manner(line="{method} {path} HTTP/1.0"),
    "absolute target": Manner(line="{method} http://127.0.0.1{path} HTTP/1.1"),
    "query": Manner(line="{method} {path}?api-version=2024-10-21&x=%2F HTTP/1.1"),
    "expects 100": Manner((_JSON, "Expect: 100-continue")),
    "offers HTTP/2": Manner(
        (_JSON, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA")
    ),
    "9 KB cookie": Manner((_JSON, "Cookie: a=" + "x" * 9000)),
    "60 KB cookie": Manner((_JSON, "Cookie: a=" + "x" * 60_000)),
    "90 headers": Manner((_JSON, *(f"X-Trace-{n}: {'y' * 600}" for n in range(90)))),
    "repeated headers": Manner((_JSON, _JSON, "User-Agent: a", "User-Agent: b")),
    "odd header values": Manner((_JSON, "X-Title: caf\xe9", "X-Empty:", "x-spaces: \t a  ")),
    "charset": Manner(("content-type: Application/JSON; charset=UTF-8",)),
    "no type": Manner(()),
    "as curl -d": Manner(("Content-Type: application/x-www-form-urlencoded",)),
    "from a page": Manner((_JSON, _ORIGIN)),
    "text from a page": Manner(("Content-Type: text/plain", _ORIGIN)),
    "accepts gzip": Manner((_JSON, "Accept-Encoding: gzip, deflate", "Accept: */*")),
    "gzipped": Manner((_JSON, "Content-Encoding: gzip"), encode=_gzipped_json),
    "indented UTF-8": Manner(encode=_indented_json),
    "wrong key": Manner(key="Authorization: Bearer no"),
    "Anthropic's key": Manner(key=f"X-Api-Key: {KEY}"),
}


@dataclass(frozen=True)
class Question:
    """A request. `trait` names the one thing about it that is out of the ordinary, if any.

    `changed_fields` are those that the trait has set. `equivalents` are bodies that mean the same
    in the bare server's own terms. Only a `greedy` reply's text is compared. Of an `endless`
    stream, only the head is read.
    """

    method: str
    path: str
    body: Any = None
    trait: str = ""
    manner: str = "plain"
    greedy: bool = True
    changed_fields: tuple[str, ...] = ()
    equivalents: tuple[Any, ...] = field(default=(), repr=False)
    endless: bool = False

    def as_bytes(self) -> bytes:
        manner = MANNERS[self.manner]
        request_line = manner.line.format(method=self.method, path=self.path)
        lines = [request_line, "Host: 127.0.0.1", manner.key, *manner.headers]
        data = b"" if self.body is None else manner.encode(self.body)
        if manner.chunked and data:
            lines.append("Transfer-Encoding: chunked")
            data = _in_two_chunks(data)
        elif data or self.method == "POST":
            lines.append(f"Content-Length: {len(data)}")
        return "\r\n".join([*lines, "", ""]).encode("latin-1") + data


def ask(port: int, question: Question, *, sorts_logprobs: bool = False) -> Answer:
    """Send a question to a port of this machine, on a new connection."""
    try:
        with socket.create_connection(("127.0.0.1", port), _TIMEOUT_SECONDS) as connection:
            connection.sendall(question.as_bytes())
            with closing(http.client.HTTPResponse(connection, method=question.method)) as response:
                response.begin()
                if question.endless and "event-stream" in response.getheader("Content-Type", ""):
                    return Answer(response.status)
                return read_answer(response, question.path, sorts_logprobs=sorts_logprobs)
    except (OSError, http.client.HTTPException) as error:
        return Answer(None, error=type(error).__name__)
