"""Token sequences, packed so that comparing and searching them runs at C speed."""

import sys
from array import array
from collections.abc import Iterable, Iterator

_SIZE = array("q").itemsize
_SIGN_BYTE = _SIZE - 1 if sys.byteorder == "little" else 0
_latest = (list[int](), b"")


def pack(tokens: Iterable[int]) -> bytes:
    """Several fixes pack the same prompt in a row, and comparing is quicker than packing."""
    global _latest
    known, packed = _latest
    if (listed := [*tokens]) != known:
        _latest = listed, (packed := array("q", listed).tobytes())
    return packed


def has_negative(packed: bytes) -> bool:
    return not packed[_SIGN_BYTE::_SIZE].isascii()


def length(packed: bytes) -> int:
    return len(packed) // _SIZE


def prefix(packed: bytes, count: int) -> bytes:
    return packed[: count * _SIZE]


def stretch(packed: bytes, start: int, end: int) -> bytes:
    return packed[start * _SIZE : end * _SIZE]


def unpack(packed: bytes) -> list[int]:
    return array("q", packed).tolist()


def common_length(first: bytes, second: bytes) -> int:
    low, high = 0, min(length(first), length(second))
    if first.startswith(second) or second.startswith(first):
        return high
    while low < high:
        middle = (low + high + 1) // 2
        if first[low * _SIZE : middle * _SIZE] == second[low * _SIZE : middle * _SIZE]:
            low = middle
        else:
            high = middle - 1
    return low


def occurrences(packed: bytes, needle: bytes) -> Iterator[int]:
    found = packed.find(needle)
    while found >= 0:
        if found % _SIZE == 0:
            yield found // _SIZE
        found = packed.find(needle, found + 1)
