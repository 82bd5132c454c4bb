"""Parses and encodes JSON for the gateway, each large field at most once."""

import json
from typing import Any

import msgspec

from fixserve.protocol.body import parse_body
from fixserve.protocol.paths import Body


def encode(value: object) -> bytes:
    """Return a value as JSON."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # agents cut their texts in the middle of a surrogate pair
        return json.dumps(value).encode()


class JsonBody:
    """The body of one request: its `fields` as the client sent them, and any changed form."""

    def __init__(self, data: bytes = b"{}") -> None:
        self._data = data
        self._is_standard = True
        self._members: dict[str, tuple[object, bytes]] = {}
        self.fields = parse_body(data, self._parse)

    def encode(self, body: Body) -> bytes:
        """Return the bytes for these fields. The client's own serve if they were only added to."""
        is_kept = all(name in body and body[name] is value for name, value in self.fields.items())
        if is_kept and len(body) == len(self.fields):
            return self._data
        if is_kept and self.fields and self._data.startswith(b'{"'):
            added = [self._member(name, body[name]) for name in body if name not in self.fields]
            return b"{%s,%s" % (b",".join(added), self._data[1:])
        return b"{%s}" % b",".join(self._member(name, value) for name, value in body.items())

    def _parse(self, data: bytes) -> Any:
        try:
            return msgspec.json.decode(data)
        except ValueError:
            # The servers in Python take more than the standard allows, such as NaN or a BOM.
            self._is_standard = False
            return json.loads(data)

    def _member(self, name: str, value: object) -> bytes:
        """Return one field as JSON. A value that was encoded before is not encoded again."""
        if name not in self._members or self._members[name][0] is not value:
            member = {name: value}
            data = encode(member) if self._is_standard else json.dumps(member).encode()
            self._members[name] = (value, data[1:-1])
        return self._members[name][1]
