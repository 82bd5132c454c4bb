"""Takes llama.cpp's saved attention rows apart by token, and puts them together again.

A saved KV cache is a header with the number of cells, each cell's position, and then each layer's
keys and values. Builds differ in three sizes, so the layout is the one that accounts for every
byte.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from fixserve.upstream import LazyModule

np: Any = LazyModule("numpy")

# Later builds open each state with a magic number and the id of its sequence.
_OPENING_BYTES = 8
# Older builds begin with their number of streams, which is far smaller than the magic number.
_MOST_STREAMS = 2**16
_ONE_STREAM = struct.pack("=I", 1)
# A cell has its position, a count of sequence ids, what a build adds to those, and then the ids.
_CELL_BYTES = (12, 16, 20, 24, 28, 32)
_ID_COUNT = slice(4, 8)
_ID_BYTES = 4
# The layers begin with a flag for transposed values, their number, and what a build adds to those.
_LAYOUT_BYTES = (8, 16)
_LAYER_HEADER_BYTES = 12


class UnknownLayoutError(ValueError):
    """llama.cpp has saved a state that cannot be taken apart."""

    def __init__(self) -> None:
        super().__init__("llama.cpp saves this model's state in a layout that is not known")


class Part(NamedTuple):
    """A header, and an array of bytes that has the cells on its second axis."""

    header: bytes
    array: Any


@dataclass(frozen=True, eq=False)
class Cells:
    """The cells of a saved KV cache. `order` lists their indices by their position."""

    opening: bytes
    parts: list[Part]
    order: Any

    @property
    def count(self) -> int:
        """The number of cells."""
        return len(self.order)

    @property
    def nbytes(self) -> int:
        """The size of the cells' arrays."""
        return sum(part.array.nbytes for part in self.parts)

    def cut(self, start: int, stop: int) -> "Cells":
        """Return the cells from the `start`th position up to the `stop`th, in that order."""
        chosen = self.order[start:stop]
        is_contiguous = bool((np.diff(chosen) == 1).all())
        index = slice(chosen[0], chosen[-1] + 1) if is_contiguous else chosen
        parts = [Part(header, array[:, index]) for header, array in self.parts]
        return Cells(self.opening, parts, np.arange(len(chosen)))


def opening_of(state: Any) -> bytes:
    """Return what a whole state and a checkpoint both begin with. Older builds have nothing."""
    if len(state) >= _OPENING_BYTES and struct.unpack_from("=I", state)[0] > _MOST_STREAMS:
        return bytes(state[:_OPENING_BYTES])
    return b""


def parse(state: Any) -> Cells | None:
    """Return the cells of a state, or None unless it is one KV cache with no gap in it."""
    return _parse_any(state, _CELL_BYTES)


def parse_spare_sequence(state: Any) -> Cells | None:
    """Parse a sequence that is beyond the context's `n_seq_max`, and make it sequence 0.

    llama.cpp lists no sequence id in such cells, and would not load them without one.
    """
    cells = _parse_any(state, [size - _ID_BYTES for size in _CELL_BYTES])
    if cells is None:
        return None
    header, without_ids = cells.parts[0]
    if without_ids[:, :, _ID_COUNT].any():
        return None
    with_ids = np.pad(without_ids, ((0, 0), (0, 0), (0, _ID_BYTES)))
    with_ids[:, :, _ID_COUNT] = np.frombuffer(struct.pack("=I", 1), np.uint8)
    opening = cells.opening
    if opening:
        opening = opening[:-_ID_BYTES] + bytes(_ID_BYTES)
    return Cells(opening, [Part(header, with_ids), *cells.parts[1:]], cells.order)


def encode(stretches: Sequence[Cells]) -> Iterator[bytes | memoryview]:
    """Yield the parts of a state that holds just these cells. Each stretch comes from `cut`."""
    yield _header(stretches[0], sum(stretch.count for stretch in stretches))
    for parts in zip(*(stretch.parts for stretch in stretches), strict=True):
        yield parts[0].header
        if len(parts) == 1:
            array = np.ascontiguousarray(parts[0].array)
        else:
            array = np.concatenate([part.array for part in parts], axis=1)
        yield memoryview(array.reshape(-1))


def join(stretches: Iterable[Cells], count: int, tail: bytes = b"") -> memoryview:
    """Return a state of `count` cells that llama.cpp can load, with `tail` after them.

    Only one stretch has to be in memory at a time.
    """
    whole = memoryview(b"")
    places: list[Part] = []
    done = 0
    for stretch in stretches:
        if not places:
            whole, places = _blank_state(stretch, count, tail)
        for place, part in zip(places, stretch.parts, strict=True):
            if part.header != place.header:
                raise ValueError("the stretches differ in their layout")
            place.array[:, done : done + stretch.count] = part.array
        done += stretch.count
    if done != count:
        raise ValueError("the rows do not reach the position")
    return whole


def _header(like: Cells, count: int) -> bytes:
    return like.opening + _ONE_STREAM + struct.pack("=I", count)


def _blank_state(like: Cells, count: int, tail: bytes) -> tuple[memoryview, list[Part]]:
    """Return a state that has all but its cells, and the places in it where those belong."""
    opening = _header(like, count)
    shapes = [(part.array.shape[0], count, part.array.shape[2]) for part in like.parts]
    sizes = [repeats * cells * width for repeats, cells, width in shapes]
    header_bytes = sum(len(part.header) for part in like.parts)
    array = np.empty(len(opening) + header_bytes + sum(sizes) + len(tail), np.uint8)
    whole = memoryview(array)
    whole[: len(opening)] = opening
    whole[len(whole) - len(tail) :] = tail

    places = []
    offset = len(opening)
    for part, shape, size in zip(like.parts, shapes, sizes, strict=True):
        whole[offset : offset + len(part.header)] = part.header
        offset += len(part.header)
        places.append(Part(part.header, array[offset : offset + size].reshape(shape)))
        offset += size
    return whole, places


def _parse_any(state: Any, cell_sizes: Sequence[int]) -> Cells | None:
    data = np.frombuffer(state, np.uint8)
    opening = opening_of(state)
    for cell_bytes, layout_bytes in product(cell_sizes, _LAYOUT_BYTES):
        with suppress(ValueError, struct.error):
            return _parse(data, opening, cell_bytes, layout_bytes)
    return None


def _parse(data: Any, opening: bytes, cell_bytes: int, layout_bytes: int) -> Cells:
    streams, count = struct.unpack_from("=II", data, len(opening))
    offset = len(opening) + struct.calcsize("=II")
    parts: list[Part] = []

    def take(header_bytes: int, repeats: int, width: int) -> None:
        nonlocal offset
        start = offset + header_bytes
        end = start + repeats * count * width
        array = data[start:end].reshape(repeats, count, width)
        parts.append(Part(bytes(data[offset:start]), array))
        offset = end

    take(0, 1, cell_bytes)
    positions = np.ascontiguousarray(parts[0].array[0, :, :4]).view(np.int32).ravel()
    order = np.argsort(positions)
    has_gap = (np.diff(positions[order]) != 1).any()
    is_transposed, layers = struct.unpack_from("=II", data, offset)
    if streams != 1 or not count or is_transposed > 1 or has_gap:
        raise UnknownLayoutError
    take(layout_bytes, 1, 0)

    # The keys of all layers come first, and then their values, which some models do not have.
    for index in range(2 * layers):
        if offset >= len(data):
            break
        if is_transposed and index >= layers:
            _, width, repeats = struct.unpack_from("=iII", data, offset)
        else:
            _, width = struct.unpack_from("=iQ", data, offset)
            repeats = 1
        if not 0 < repeats * width < len(data):
            raise UnknownLayoutError
        take(_LAYER_HEADER_BYTES, repeats, width)
    if offset != len(data):
        raise UnknownLayoutError
    return Cells(opening, parts, order)
