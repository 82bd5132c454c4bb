"""Token sequences, packed so that comparing and searching them runs at C speed."""

from array import array
from collections.abc import Iterable, Iterator

_SIZE = array("q").itemsize


def pack(tokens: Iterable[int]) -> bytes:
    return array("q", tokens).tobytes()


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
