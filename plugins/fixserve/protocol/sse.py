"""Server-sent events, kept as the bytes that they came as."""

import json
import re
from typing import Any

CONTENT_TYPE = "text/event-stream"
KEEPALIVE = b":\n\n"
DONE = b"data: [DONE]\n\n"

_BLANK_LINE = re.compile(rb"\r?\n\r?\n")
_NEWLINE = ord("\n")
_DATA = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)


class Splitter:
    """Cuts a stream into whole events. `rest` is what has come of the next one."""

    def __init__(self) -> None:
        self.rest = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        if not self.rest and chunk.find(b"\n") == len(chunk) - 2 >= 0 and chunk[-1] == _NEWLINE:
            return [chunk]  # one event of one line, as nearly every token comes
        data, events, start = self.rest + chunk, [], 0
        for end in _BLANK_LINE.finditer(data, max(len(self.rest) - 3, 0)):
            events.append(data[start : end.end()])
            start = end.end()
        self.rest = data[start:]
        return events


def has_data(event: bytes) -> bool:
    """False for a comment, which only keeps the connection alive."""
    return event.startswith(b"data:") or b"\ndata:" in event


def data_of(event: bytes) -> bytes:
    return b"\n".join(_DATA.findall(event))


def parse(event: bytes) -> dict[str, Any]:
    """The JSON object in an event, or an empty one."""
    return json_object(data_of(event))


def json_object(data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def encode(value: dict[str, Any], *, named: bool = False) -> bytes:
    """`named` repeats the object's type as the name of the event."""
    name = f"event: {value['type']}\n" if named else ""
    return f"{name}data: {json.dumps(value, separators=(',', ':'))}\n\n".encode()
