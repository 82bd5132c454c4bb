"""Takes llama.cpp's saved rows of attention apart by token, and puts them together again.

They are a head with the number of cells, each cell's position, and then each layer's keys and
values. Builds differ in three sizes, so the layout is the one that accounts for every byte.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from fixserve.upstream import LazyModule

np: Any = LazyModule("numpy")

# Later builds open each state with a mark and the id of its sequence.
_OPENINGS = (8, 0)
_ONE_STREAM = struct.pack("=I", 1)
_CELL_BYTES = (12, 16, 20, 24, 28, 32)
_LAYOUT_BYTES = (8, 16)


class Cells(NamedTuple):
    """Each of `parts` is a head of bytes, and an array with the cells on its second axis.

    `order` lists the cells by their position.
    """

    opening: bytes
    parts: list[tuple[bytes, Any]]
    order: Any

    def cut(self, start: int, stop: int) -> "Cells":
        chosen = self.order[start:stop]
        is_run = bool((np.diff(chosen) == 1).all())
        index = slice(chosen[0], chosen[-1] + 1) if is_run else chosen
        parts = [(head, array[:, index]) for head, array in self.parts]
        return Cells(self.opening, parts, np.arange(len(chosen)))

    def encoded(self) -> Iterator[bytes | memoryview]:
        """Yield the parts of a state that holds just these cells."""
        yield self.opening + _ONE_STREAM + struct.pack("=I", len(self.order))
        for head, array in self.parts:
            yield head
            yield memoryview(np.ascontiguousarray(array).reshape(-1))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for _, array in self.parts)


def opening_of(state: Any) -> bytes:
    """What a whole state and a checkpoint both begin with."""
    has_mark = len(state) >= _OPENINGS[0] and struct.unpack_from("=I", state)[0] > 2**16
    return bytes(state[: _OPENINGS[0] * has_mark])


def parse(state: Any) -> Cells | None:
    """None unless it is one KV cache, with no gap in its positions."""
    data, opening = np.frombuffer(state, np.uint8), opening_of(state)
    for cell_bytes, layout_bytes in product(_CELL_BYTES, _LAYOUT_BYTES):
        with suppress(ValueError, struct.error):
            return _parse(data, opening, cell_bytes, layout_bytes)
    return None


def joined(stretches: Iterable[Cells], count: int, tail: bytes = b"") -> bytearray:
    """A state of `count` cells that llama.cpp can load. Only one stretch is needed at a time."""
    whole, places, done = bytearray(), list[tuple[bytes, Any]](), 0
    for stretch in stretches:
        if not places:
            whole, places = _blank(stretch, count, tail)
        for (head, place), (own, array) in zip(places, stretch.parts, strict=True):
            if own != head:
                raise ValueError("the stretches differ in their layout")
            place[:, done : done + len(stretch.order)] = array
        done += len(stretch.order)
    if done != count:
        raise ValueError("the rows do not reach the position")
    return whole


def _blank(like: Cells, count: int, tail: bytes) -> tuple[bytearray, list[tuple[bytes, Any]]]:
    """A state with all but its cells, and the places for those."""
    opening = like.opening + _ONE_STREAM + struct.pack("=I", count)
    sizes = [len(array) * count * array.shape[2] for _, array in like.parts]
    heads = sum(len(head) for head, _ in like.parts)
    whole = bytearray(len(opening) + heads + sum(sizes) + len(tail))
    view, at, places = memoryview(whole), len(opening), []
    view[:at], view[len(whole) - len(tail) :] = opening, tail
    for (head, array), size in zip(like.parts, sizes, strict=True):
        view[at : at + len(head)] = head
        place = np.frombuffer(whole, np.uint8)[at + len(head) : at + len(head) + size]
        places.append((head, place.reshape(len(array), count, array.shape[2])))
        at += len(head) + size
    return whole, places


def _parse(data: Any, opening: bytes, cell_bytes: int, layout_bytes: int) -> Cells:
    streams, count = struct.unpack_from("=II", data, len(opening))
    at, parts = len(opening) + 8, []

    def take(head_bytes: int, repeats: int, width: int) -> None:
        nonlocal at
        start, end = at + head_bytes, at + head_bytes + repeats * count * width
        parts.append((bytes(data[at:start]), data[start:end].reshape(repeats, count, width)))
        at = end

    take(0, 1, cell_bytes)
    positions = np.ascontiguousarray(parts[0][1][0, :, :4]).view(np.int32).ravel()
    order = np.argsort(positions)
    is_transposed, layers = struct.unpack_from("=II", data, at)
    if streams != 1 or not count or is_transposed > 1 or (np.diff(positions[order]) != 1).any():
        raise ValueError("another layout")
    take(layout_bytes, 1, 0)
    while at < len(data) and len(parts) < 2 + 2 * layers:
        if is_transposed and len(parts) >= 2 + layers:
            _, width, repeats = struct.unpack_from("=iII", data, at)
        else:
            (_, width), repeats = struct.unpack_from("=iQ", data, at), 1
        if not 0 < repeats * width < len(data):
            raise ValueError("another layout")
        take(12, repeats, width)
    if at != len(data):
        raise ValueError("another layout")
    return Cells(opening, parts, order)
