"""Chooses the files that a state still needs on disk, and writes them in small pieces."""

import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fixserve.host.activation import current_settings
from fixserve_patches.shared.checkpoints.tokens import length, prefix
from fixserve_patches.shared.disk.cache_files import CacheFiles, Kind, Match
from fixserve_patches.shared.disk.states import (
    Encoded,
    Snapshot,
    checkpoint_files,
    reach_of,
    row_files,
)

# A request that arrives during a save shares the machine with at most one piece.
PIECE_BYTES = 2**21
_SMALLEST_FILE = 2**20
_LARGEST_FILE = 2**25
_FILES_IN_THE_MEMORY_BUDGET = 128
_MOST_ROWS = 4096
# These are no less than a file takes to describe a model's layers, and for each token's id.
_HEADER_BYTES = 2**15
_LABEL_BYTES_PER_TOKEN = 8
# One state may take this share of the folder's budget.
_LARGEST_SHARE = 0.9
# Nobody notices so many more tokens, so a checkpoint this soon after another needs no file.
_NEAR_TOKENS = 16


class MissingFile(NamedTuple):
    """A file for the tokens from `start` to `end`, of about `size` bytes."""

    kind: Kind
    start: int
    end: int
    size: int


class Plan(NamedTuple):
    """The `files` to write, in order. With them a restart computes `tokens_gained` fewer tokens.

    `checkpoints` are the positions of those that matter most, whether written or not.
    """

    files: list[MissingFile]
    tokens_gained: int
    checkpoints: list[int]

    @property
    def nbytes(self) -> int:
        """The size of all its files."""
        return sum(file.size for file in self.files)


def plan_for(snapshot: Snapshot, *, is_final: bool = False) -> Plan:
    """Return what the disk lacks of a state, as far as the budget has room for it."""
    cache_files = snapshot.cache_files
    chain = row_files(cache_files, snapshot.tokens)
    on_disk = checkpoint_files(cache_files, snapshot.tokens)
    _mark_used(cache_files, chain, on_disk.values())
    reach = reach_of(chain)
    if reach < snapshot.first_row:  # the rows that it goes on from have been evicted
        return Plan([], 0, [])
    per_row = snapshot.bytes_per_row + _LABEL_BYTES_PER_TOKEN
    room = _LARGEST_SHARE * cache_files.folder.budget
    if not snapshot.checkpoints:
        end = min(length(snapshot.tokens), int(room / per_row))
        return Plan(_rows_between(reach, end, per_row), max(end - reach, 0), [])

    essential = _essential_checkpoints(snapshot, set(on_disk), per_row, room, is_final=is_final)
    end = max(essential, default=0)
    files = _rows_between(reach, end, per_row)
    files += [_checkpoint_at(snapshot, at) for at in essential if at not in on_disk]
    # A save that is cut short then leaves the system prompt in a state that can be used.
    files.sort(key=lambda file: file.start)
    spare = cache_files.allowance.spare(cache_files.folder.budget)
    spare -= sum(file.size for file in files)
    files += _checkpoints_for_edits(snapshot, {*on_disk, *essential}, end, spare)
    restorable = max((at for at in on_disk if at <= reach), default=0)
    return Plan(files, max(end - restorable, 0), essential)


def _mark_used(cache_files: CacheFiles, chain: list[Match], checkpoints: Iterable[str]) -> None:
    """Keep a state's files from eviction, and its first rows the longest."""
    rows = [match.name for match in chain]
    cache_files.folder.mark_used([*rows, *checkpoints])


def _essential_checkpoints(
    snapshot: Snapshot, on_disk: set[int], per_row: float, room: float, *, is_final: bool
) -> list[int]:
    """Return the positions that a new chat or the next turn starts from: the first and last two."""
    places = sorted(snapshot.checkpoints)
    chosen: list[int] = []
    for at in sorted({places[0], *places[-2:]}):
        checkpoint_bytes = sum(snapshot.checkpoints[each].nbytes for each in (*chosen, at))
        needed = at * per_row + checkpoint_bytes
        is_near = bool(chosen) and at - chosen[-1] <= _NEAR_TOKENS
        is_worth_it = not is_near and _is_worth_a_file(snapshot, at, {*on_disk, *chosen})
        if (is_final or at in on_disk or is_worth_it) and needed <= room:
            chosen.append(at)
    return chosen


def _checkpoints_for_edits(
    snapshot: Snapshot, kept: set[int], end: int, spare: int
) -> list[MissingFile]:
    """Return files for the other checkpoints, the latest first, within `spare` bytes."""
    wanted: set[int] = set()
    for at in sorted(snapshot.checkpoints.keys() - kept):
        earlier = kept | wanted
        is_apart = _tokens_since(earlier, at) > _NEAR_TOKENS
        if at < end and is_apart and _is_worth_a_file(snapshot, at, earlier):
            wanted.add(at)
    files = []
    for at in sorted(wanted, reverse=True):
        file = _checkpoint_at(snapshot, at)
        if file.size <= spare:
            files.append(file)
            spare -= file.size
    return files


def _is_worth_a_file(snapshot: Snapshot, at: int, kept: set[int]) -> bool:
    """Return whether a checkpoint is too far from the one before it to be computed from there."""
    size = snapshot.checkpoints[at].nbytes
    return snapshot.cache_files.read_cost.favours_saving(size, _tokens_since(kept, at))


def _tokens_since(kept: set[int], at: int) -> int:
    """Return how far a position is from the kept checkpoint before it."""
    return at - max((other for other in kept if other < at), default=0)


def _checkpoint_at(snapshot: Snapshot, at: int) -> MissingFile:
    return MissingFile("checkpoint", at, at, snapshot.checkpoints[at].nbytes + _HEADER_BYTES)


def _rows_between(first: int, end: int, per_row: float) -> list[MissingFile]:
    step = rows_per_file(per_row)
    files = []
    for start in range(first, end, step):
        stop = min(start + step, end)
        size = math.ceil((stop - start) * per_row) + _HEADER_BYTES
        files.append(MissingFile("rows", start, stop, size))
    return files


def rows_per_file(per_row: float) -> int:
    """Return how many rows a file holds. It is in memory a few times over while it is read."""
    size = _LARGEST_FILE
    if memory_budget := current_settings().memory_bytes:
        size = min(max(memory_budget // _FILES_IN_THE_MEMORY_BUDGET, _SMALLEST_FILE), _LARGEST_FILE)
    rows = int(size / max(per_row, 1))
    return max(min(rows, _MOST_ROWS), 1)


class UnfinishedFile:
    """A cache file that is written piece by piece. It is created with the first."""

    def __init__(self, cache_files: CacheFiles, size: int) -> None:
        self._cache_files = cache_files
        self._size = size
        self._removal = ExitStack()
        self._path: Path | None = None
        self._checksum = 0

    def append(self, piece: bytes) -> None:
        """Add a piece of the state."""
        with self._created().open("r+b") as file:
            file.seek(0, os.SEEK_END)
            self._cache_files.allowance.spend(len(piece))
            file.write(piece)
        self._checksum = zlib.crc32(piece, self._checksum)

    def finish(self, kind: Kind, tokens: bytes, start: int) -> None:
        """Label the file and give it its name. `tokens` are all up to the end of its stretch."""
        self._cache_files.publish(self._created(), self._checksum, kind, tokens, start)
        self.discard()

    def discard(self) -> None:
        """Remove the file, unless it was finished."""
        self._removal.close()

    def _created(self) -> Path:
        if self._path is None:
            self._path = self._removal.enter_context(self._cache_files.folder.new_file(self._size))
        return self._path


class Step(NamedTuple):
    """A little work on a `file`. It refers to none of a server's memory."""

    file: UnfinishedFile
    run: Callable[[], None]


def steps_for(snapshot: Snapshot, plan: Plan) -> Iterator[Step]:
    """Yield the steps of a plan. Making a step encodes a piece, and running it writes that."""
    cache_files = snapshot.cache_files
    tokens = snapshot.tokens
    for kind, start, end, size in plan.files:
        file = UnfinishedFile(cache_files, size)
        if kind == "rows":
            encoded = snapshot.rows(start, end)
        else:
            encoded = snapshot.checkpoints[end].encode()
        for piece in _in_pieces(encoded):
            yield Step(file, partial(file.append, piece))
        yield Step(file, partial(file.finish, kind, prefix(tokens, end), start))
    if plan.files:
        on_disk = checkpoint_files(cache_files, tokens)
        essential = [on_disk[at] for at in plan.checkpoints if at in on_disk]
        _mark_used(cache_files, row_files(cache_files, tokens), essential)


def _in_pieces(encoded: Encoded) -> Iterable[bytes]:
    """Yield copies of the same bytes, cut or joined to about `PIECE_BYTES` each."""
    gathered: list[memoryview] = []
    size = 0
    for part in encoded:
        for start in range(0, len(part), PIECE_BYTES):
            gathered.append(memoryview(part)[start : start + PIECE_BYTES])
            size += len(gathered[-1])
            if size >= PIECE_BYTES:
                yield b"".join(gathered)
                gathered.clear()
                size = 0
    if gathered:
        yield b"".join(gathered)
