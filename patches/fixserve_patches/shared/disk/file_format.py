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
# The footer has the sizes of the three parts, two checksums, the version and the magic.
_FOOTER = struct.Struct("<QIIIII8s")
_LARGEST_LABEL = 2**26
_BLOCK = 2**22


class DamagedFileError(OSError):
    """A file is not as it was written, or is no cache file of this version."""


class Label(NamedTuple):
    """Holds what a file says of itself. `checksum` is the CRC-32 of its state."""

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
    """Return a file's label, or raise DamagedFileError."""
    end = file.seek(0, os.SEEK_END) - _FOOTER.size
    if end < 0:
        raise DamagedFileError("it is cut short")
    file.seek(end)
    footer = _FOOTER.unpack(file.read(_FOOTER.size))
    state_bytes, token_bytes, fact_bytes, state_checksum, label_checksum, version, magic = footer
    label_bytes = token_bytes + fact_bytes
    is_this_format = version == VERSION and magic == _MAGIC
    if not is_this_format or state_bytes + label_bytes != end or label_bytes > _LARGEST_LABEL:
        raise DamagedFileError("it is cut short, or of another kind")
    file.seek(state_bytes)
    label = file.read(label_bytes)
    if zlib.crc32(label) != label_checksum:
        raise DamagedFileError("its label has changed")
    return Label(label[:token_bytes], json.loads(label[token_bytes:]), state_bytes, state_checksum)


def read_state(file: BinaryIO, label: Label) -> bytes:
    """Return a file's state, or raise DamagedFileError."""
    file.seek(0)
    state = file.read(label.state_bytes)
    if zlib.crc32(state) != label.checksum:
        raise DamagedFileError("its state has changed")
    return state


def check_state(file: BinaryIO, label: Label) -> None:
    """Raise DamagedFileError if a state has changed. This is for an engine that reads it itself."""
    if _checksum(file, label.state_bytes) != label.checksum:
        raise DamagedFileError("its state has changed")


def _checksum(file: BinaryIO, size: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, size, _BLOCK):
        checksum = zlib.crc32(file.read(min(_BLOCK, size - start)), checksum)
    return checksum
