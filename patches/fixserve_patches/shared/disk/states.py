"""A conversation's state as files: its rows in stretches, and a file for each checkpoint.

A later turn adds only its own rows and checkpoints, and chats share the files of a common prefix.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fixserve_patches.shared.checkpoints.tokens import length
from fixserve_patches.shared.disk.cache_files import CacheFiles, Match

# The bytes of a file's state, in parts that are made as they are asked for.
Encoded = Iterable[bytes | memoryview]


class Checkpoint(NamedTuple):
    """The state at one position that cannot be trimmed, with the memory that it holds."""

    nbytes: int
    encode: Callable[[], Encoded]


@dataclass(eq=False)
class Snapshot:
    """Holds what a server holds of some `tokens`. `rows` encodes a stretch of its `row_bytes`.

    A later snapshot of the same `source` that shares all up to the `anchor` takes its place. It has
    no rows before `first_row`, because the disk had those when it was made.
    """

    cache_files: CacheFiles
    tokens: bytes
    anchor: int
    rows: Callable[[int, int], Encoded]
    row_bytes: int
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    source: Hashable = None
    first_row: int = 0

    @property
    def nbytes(self) -> int:
        """The memory that its rows and checkpoints hold."""
        return self.row_bytes + sum(each.nbytes for each in self.checkpoints.values())

    @property
    def bytes_per_row(self) -> float:
        """The size of one token's rows."""
        return self.row_bytes / (length(self.tokens) - self.first_row)


class Rows(NamedTuple):
    """An encoded stretch of rows, of which those from `first` up to `last` are wanted."""

    encoded: bytes
    first: int
    last: int


class State(NamedTuple):
    """A state that is being restored. To spare memory, its `rows` are read one by one."""

    position: int
    rows: Iterator[Rows]
    checkpoint: bytes | None


def reach(cache_files: CacheFiles, tokens: bytes) -> int:
    """Return for how many of these tokens the disk has the rows."""
    return reach_of(row_files(cache_files, tokens))


def reach_of(chain: list[Match]) -> int:
    """Return how many tokens the files from `row_files` cover."""
    return chain[-1].shared if chain else 0


def forget(cache_files: CacheFiles, prompt: bytes) -> None:
    """Remove all files that this prompt would be restored from."""
    names = [match.name for match in row_files(cache_files, prompt)]
    names.extend(checkpoint_files(cache_files, prompt).values())
    for name in names:
        cache_files.folder.remove(name)


def row_files(cache_files: CacheFiles, tokens: bytes) -> list[Match]:
    """Return files of rows, each of which reaches further than the one before, with no gap."""
    matches = cache_files.matches(tokens, "rows")
    matches.sort(key=lambda match: (match.start, -match.shared, match.end))
    chain = []
    covered = 0
    for match in matches:
        if match.start <= covered < match.shared:
            chain.append(match)
            covered = match.shared
    return chain


def checkpoint_files(cache_files: CacheFiles, tokens: bytes) -> dict[int, str]:
    """Return the names of the checkpoints on these tokens, by their position."""
    return {match.end: match.name for match in cache_files.matches(tokens, "checkpoint")}
