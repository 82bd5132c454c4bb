"""A conversation's state as files: its rows in stretches, and a file for each checkpoint.

A later turn adds only its own rows and checkpoints, and chats share the files of a common start.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from fixserve.journal.reporting import report
from fixserve.records import log_failure, record
from fixserve_patches.shared.checkpoints.tokens import length, prefix
from fixserve_patches.shared.disk.cache_files import CacheFiles, Match

T = TypeVar("T")

# The bytes of a file's state, in parts that are made as they are asked for.
Encoded = Iterable[bytes | memoryview]

_TRIES = 3


class Checkpoint(NamedTuple):
    nbytes: int
    encode: Callable[[], Encoded]


@dataclass(eq=False)
class Snapshot:
    """What a server holds of some `tokens`. `rows` encodes a stretch of its `row_bytes`.

    A later one of the same `source` that shares all up to the `anchor` takes its place.
    """

    cache_files: CacheFiles
    tokens: bytes
    anchor: int
    rows: Callable[[int, int], Encoded]
    row_bytes: int
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    source: Hashable = None

    @property
    def nbytes(self) -> int:
        return self.row_bytes + sum(each.nbytes for each in self.checkpoints.values())


class Rows(NamedTuple):
    """An encoded stretch, of which those from `first` up to `last` are wanted."""

    encoded: bytes
    first: int
    last: int


class State(NamedTuple):
    """Its `rows` are read as they are asked for, to spare memory."""

    position: int
    rows: Iterator[Rows]
    checkpoint: bytes | None


def reach(cache_files: CacheFiles, tokens: bytes) -> int:
    """How many of their rows are on disk."""
    return max((match.shared for match in row_files(cache_files, tokens)), default=0)


def restore(
    cache_files: CacheFiles,
    prompt: bytes,
    held: int,
    load: Callable[[State], T],
    *,
    with_checkpoint: bool,
) -> tuple[T, int] | None:
    """Loads the furthest state short of the prompt's last token, if that beats computing.

    Returns what `load` gave, and the position. Whatever else that raises, the files go.
    """
    start = prefix(prompt, length(prompt) - 1)
    for _ in range(_TRIES):  # a damaged file is gone the next time
        chain, checkpoint = row_files(cache_files, start), None
        position = chain[-1].shared if chain else 0
        if with_checkpoint:
            usable = checkpoint_files(cache_files, prefix(start, position))
            checkpoint = usable.get(position := max(usable, default=0))
        begins = [0, *(match.shared for match in chain)]
        parts = [(m, begin) for m, begin in zip(chain, begins, strict=False) if begin < position]
        names = [match.name for match, _ in parts] + ([checkpoint] if checkpoint else [])
        if position <= held or not cache_files.is_worth_reading(names, position - held):
            return None
        try:
            rows = (
                Rows(cache_files.read(m.name), begin - m.start, min(m.shared, position) - m.start)
                for m, begin in parts
            )
            loaded = load(
                State(position, rows, cache_files.read(checkpoint) if checkpoint else None)
            )
        except OSError:
            continue
        except Exception as error:
            log_failure("restoring a prompt cache", error)
            forget(cache_files, prompt)
            return None
        cache_files.folder.mark_used(names)
        record(cache_files.fix_id, "repaired", f"resumed at token {position} in place of {held}")
        report(source="disk")
        return loaded, position
    return None


def forget(cache_files: CacheFiles, prompt: bytes) -> None:
    """All that this prompt would be restored from."""
    for name in (
        *(m.name for m in row_files(cache_files, prompt)),
        *checkpoint_files(cache_files, prompt).values(),
    ):
        cache_files.folder.remove(name)


def row_files(cache_files: CacheFiles, tokens: bytes) -> list[Match]:
    """Files of rows, each of which reaches further than the one before, with no gap."""
    chain, covered = [], 0
    for match in sorted(
        cache_files.matches(tokens, "rows"), key=lambda m: (m.start, -m.shared, m.end)
    ):
        if match.start <= covered < match.shared:
            chain.append(match)
            covered = match.shared
    return chain


def checkpoint_files(cache_files: CacheFiles, tokens: bytes) -> dict[int, str]:
    """Return the names of the checkpoints on these tokens, by their position."""
    return {match.end: match.name for match in cache_files.matches(tokens, "checkpoint")}
