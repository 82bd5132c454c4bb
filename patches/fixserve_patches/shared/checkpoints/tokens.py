"""Token sequences, packed so that comparing and searching them runs at C speed."""

import sys
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_SIZE = array("q").itemsize
_SIGN_BYTE = _SIZE - 1 if sys.byteorder == "little" else 0


@dataclass
class _LatestPacked:
    """The tokens that were packed last, and the result, in one value that threads may replace."""

    pair: tuple[list[int], bytes]


_LATEST = _LatestPacked(([], b""))


def pack(tokens: Iterable[int]) -> bytes:
    """Return the packed form of these tokens."""
    listed = list(tokens)
    # Several fixes pack the same prompt in a row, and comparing is quicker than packing.
    latest, packed = _LATEST.pair
    if listed != latest:
        packed = array("q", listed).tobytes()
        _LATEST.pair = (listed, packed)
    return packed


def has_negative(packed: bytes) -> bool:
    """Return whether any token's id is below zero."""
    return not packed[_SIGN_BYTE::_SIZE].isascii()


def length(packed: bytes) -> int:
    """Return the number of tokens."""
    return len(packed) // _SIZE


def prefix(packed: bytes, count: int) -> bytes:
    """Return the first `count` tokens."""
    return packed[: count * _SIZE]


def stretch(packed: bytes, start: int, end: int) -> bytes:
    """Return the tokens from `start` up to `end`."""
    return packed[start * _SIZE : end * _SIZE]


def unpack(packed: bytes) -> list[int]:
    """Return the tokens as a list."""
    return array("q", packed).tolist()


def common_length(first: bytes, second: bytes) -> int:
    """Return the number of tokens in the prefix that both share."""
    low = 0
    high = min(length(first), length(second))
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
    """Yield each position at which the tokens of `needle` begin."""
    found = packed.find(needle)
    while found >= 0:
        if found % _SIZE == 0:
            yield found // _SIZE
        found = packed.find(needle, found + 1)
