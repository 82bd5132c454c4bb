"""Server-sent events, kept as the bytes that they came as."""

import json
import re
from collections.abc import Mapping
from typing import Any

CONTENT_TYPE = "text/event-stream"
KEEPALIVE = b":\n\n"
DONE = b"data: [DONE]\n\n"

_BLANK_LINE = re.compile(rb"\r?\n\r?\n")
_DATA = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)
_compact = json.JSONEncoder(separators=(",", ":")).encode
_compact_unicode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class Splitter:
    """Cuts a stream into whole events. `rest` is what has come of the next one."""

    def __init__(self) -> None:
        self.rest = b""

    def feed(self, piece: bytes) -> list[bytes]:
        """Return the events that this piece of the stream completes."""
        if not self.rest and _is_one_line(piece):  # as nearly every token comes
            return [piece]
        data = self.rest + piece
        events = []
        start = 0
        for end in _BLANK_LINE.finditer(data, max(len(self.rest) - 3, 0)):
            events.append(data[start : end.end()])
            start = end.end()
        self.rest = data[start:]
        return events


def _is_one_line(data: bytes) -> bool:
    """Return whether the data is exactly one event of one line."""
    return data.endswith(b"\n\n") and data.find(b"\n") == len(data) - 2


def has_data(event: bytes) -> bool:
    """Return False for a comment, which only keeps the connection alive."""
    return event.startswith(b"data:") or b"\ndata:" in event


def data_of(event: bytes) -> bytes:
    """Return the text of an event's data lines."""
    if event.startswith(b"data: ") and _is_one_line(event):
        return event[len(b"data: ") : -2].removesuffix(b"\r")
    return b"\n".join(_DATA.findall(event))


def parse(event: bytes) -> dict[str, Any]:
    """Return the JSON object in an event, or an empty one."""
    return json_object(data_of(event))


def json_object(data: bytes) -> dict[str, Any]:
    """Return the JSON object that the data is, or an empty one."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def encode_json(value: object) -> bytes:
    """Return the body of a whole reply. Half a surrogate pair is written as JSON escapes it."""
    return _compact_unicode(value).encode(errors="backslashreplace")


def encode(value: Mapping[str, Any], *, named: bool = False) -> bytes:
    """Return an event. One that is `named` repeats the object's type as its name."""
    name = f"event: {value['type']}\n" if named else ""
    return f"{name}data: {_compact(value)}\n\n".encode()
