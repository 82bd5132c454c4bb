"""Reads the table of keys at the start of a GGUF file.

The `gguf` package would do, but it needs NumPy, and takes seconds over a large vocabulary.
"""

import mmap
import struct
from typing import Any

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_STRING = 8
_ARRAY = 9
# The other types of value, as `struct` spells them.
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
# An array with a number for each layer is shorter than this.
_LONGEST_ARRAY = 4096
_LENGTH = struct.Struct("<Q")


def read_keys(path: str) -> dict[str, Any]:
    """Return a file's keys and values. One that is no whole GGUF has none; the server reports it.

    An array of strings, or one as long as a vocabulary, is passed over and reads as None.
    """
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Table(data).read()
    except (OSError, ValueError, KeyError, OverflowError, struct.error):
        return {}


class _Table:
    """Reads the table from the start of a mapped file."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = 0

    def read(self) -> dict[str, Any]:
        magic, version, _, count = self._unpack("4sIQQ")
        if magic != _MAGIC or version not in _VERSIONS:
            raise ValueError("not a GGUF file")
        keys = {}
        for _ in range(count):
            name = self._string()
            (kind,) = self._unpack("I")
            keys[name] = self._value(kind)
        return keys

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._unpack(_NUMBERS[kind])[0]
        kind, count = self._unpack("IQ")
        if kind == _STRING:
            self._skip_strings(count)
            return None
        if count > _LONGEST_ARRAY:
            self._at += count * struct.calcsize(f"<{_NUMBERS[kind]}")
            return None
        return list(self._unpack(f"{count}{_NUMBERS[kind]}"))

    def _string(self) -> str:
        (size,) = self._unpack("Q")
        (text,) = self._unpack(f"{size}s")
        return str(text, "utf-8", "replace")

    def _skip_strings(self, count: int) -> None:
        for _ in range(count):
            (size,) = _LENGTH.unpack_from(self._data, self._at)
            self._at += _LENGTH.size + size

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values
