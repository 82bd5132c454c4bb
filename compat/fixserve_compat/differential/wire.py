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
_PATIENCE_SECONDS = 30


@dataclass(frozen=True)
class Manner:
    headers: tuple[str, ...] = (_JSON,)
    line: str = "{method} {path} HTTP/1.1"
    encode: Callable[[Any], bytes] = lambda body: json.dumps(body).encode()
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
    "gzipped": Manner(
        (_JSON, "Content-Encoding: gzip"),
        encode=lambda body: gzip.compress(json.dumps(body).encode()),
    ),
    "indented UTF-8": Manner(
        encode=lambda body: f"\n{json.dumps(body, indent=1, ensure_ascii=False)}\r\n".encode(
            errors="backslashreplace"
        )
    ),
    "wrong key": Manner(key="Authorization: Bearer no"),
    "Anthropic's key": Manner(key=f"X-Api-Key: {KEY}"),
}


@dataclass(frozen=True)
class Question:
    """`trait` names the one thing that is out of the ordinary, if there is one.

    A `twin` is a body that means the same in the server's own terms. Only a `greedy` reply's text
    is compared. Of an `endless` one, only the head is read.
    """

    method: str
    path: str
    body: Any = None
    trait: str = ""
    manner: str = "plain"
    greedy: bool = True
    twin: Any = field(default=None, repr=False)
    endless: bool = False

    def as_bytes(self) -> bytes:
        manner = MANNERS[self.manner]
        lines = [manner.line.format(method=self.method, path=self.path), "Host: 127.0.0.1"]
        lines += [manner.key, *manner.headers]
        data = b"" if self.body is None else manner.encode(self.body)
        if manner.chunked and data:
            lines.append("Transfer-Encoding: chunked")
            pieces = (data[:7], data[7:], b"")
            data = b"".join(b"%x\r\n%s\r\n" % (len(p), p) for p in pieces if p) + b"0\r\n\r\n"
        elif data or self.method == "POST":
            lines.append(f"Content-Length: {len(data)}")
        return "\r\n".join([*lines, "", ""]).encode("latin-1") + data


def ask(port: int, question: Question, *, sorts_logprobs: bool = False) -> Answer:
    try:
        with socket.create_connection(("127.0.0.1", port), _PATIENCE_SECONDS) as connection:
            connection.sendall(question.as_bytes())
            with closing(http.client.HTTPResponse(connection, method=question.method)) as response:
                response.begin()
                if question.endless:
                    return Answer(response.status)
                return read_answer(response, sorts_logprobs=sorts_logprobs)
    except (OSError, http.client.HTTPException) as error:
        return Answer(None, error=type(error).__name__)
