"""A cache file: an engine's state, its tokens, some facts as JSON, and a footer with checksums.

The state comes first, so that llama-server can write and read it in place.
"""

import json
import os
import struct
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

VERSION = 1
_MAGIC = b"fixserve"
# The sizes of the three parts, the CRC-32 of the state and of the other two, and the version.
_FOOTER = struct.Struct("<QIIIII8s")
_LARGEST_LABEL = 2**26
_BLOCK = 2**22


class DamagedFileError(OSError):
    pass


class Label(NamedTuple):
    tokens: bytes
    facts: dict[str, Any]
    state_bytes: int
    checksum: int


def append_label(file: BinaryIO, checksum: int, tokens: bytes, facts: Mapping[str, object]) -> int:
    """Label a file that holds only a state with this CRC-32, and return the bytes added."""
    size = file.seek(0, os.SEEK_END)
    text = json.dumps(facts).encode()
    own_checksum = zlib.crc32(tokens + text)
    footer = _FOOTER.pack(size, len(tokens), len(text), checksum, own_checksum, VERSION, _MAGIC)
    return file.write(tokens + text + footer)


def read_label(file: BinaryIO) -> Label:
    if (end := file.seek(0, os.SEEK_END) - _FOOTER.size) < 0:
        raise DamagedFileError("it is cut short")
    file.seek(end)
    size, tokens, text, checksum, own_checksum, *kind = _FOOTER.unpack(file.read(_FOOTER.size))
    if kind != [VERSION, _MAGIC] or size + tokens + text != end or tokens + text > _LARGEST_LABEL:
        raise DamagedFileError("it is cut short, or of another kind")
    file.seek(size)
    if zlib.crc32(label := file.read(tokens + text)) != own_checksum:
        raise DamagedFileError("its label has changed")
    return Label(label[:tokens], json.loads(label[tokens:]), size, checksum)


def read_state(file: BinaryIO, label: Label) -> bytes:
    file.seek(0)
    if zlib.crc32(state := file.read(label.state_bytes)) != label.checksum:
        raise DamagedFileError("its state has changed")
    return state


def check_state(file: BinaryIO, label: Label) -> None:
    """For a state that the engine reads itself."""
    if _checksum(file, label.state_bytes) != label.checksum:
        raise DamagedFileError("its state has changed")


def _checksum(file: BinaryIO, size: int) -> int:
    checksum = file.seek(0)
    for start in range(0, size, _BLOCK):
        checksum = zlib.crc32(file.read(min(_BLOCK, size - start)), checksum)
    return checksum
