"""Restores a prompt from the disk, or from a state that is still waiting to be written."""

import sys
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple, TypeVar

from fixserve import record
from fixserve.journal.reporting import report
from fixserve.records import log_failure
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import common_length, length, prefix
from fixserve_patches.shared.disk import states
from fixserve_patches.shared.disk.cache_files import CacheFiles, Match
from fixserve_patches.shared.disk.process import DISK
from fixserve_patches.shared.disk.saving import rows_per_file
from fixserve_patches.shared.disk.states import Rows, Snapshot, State

T = TypeVar("T")

# A damaged file is gone on the next try.
_TRIES = 3
# Beside the state that is put together, the file that is being read is in memory this many times.
_COPIES_OF_A_FILE = 2


class _Queued(NamedTuple):
    """A state in the write queue, from which a prompt can go on at `position`."""

    snapshot: Snapshot
    position: int

    @property
    def nbytes(self) -> int:
        """The size of the state at that position."""
        rows = int(self.snapshot.bytes_per_row * self.position)
        checkpoint = self.snapshot.checkpoints.get(self.position)
        return rows + checkpoint.nbytes if checkpoint else rows


class _Stored(NamedTuple):
    """The files that hold the state at `position`."""

    position: int
    row_files: list[Match]
    checkpoint_file: str | None

    @property
    def names(self) -> list[str]:
        """The names of all these files."""
        names = [match.name for match in self.row_files]
        if self.checkpoint_file:
            names.append(self.checkpoint_file)
        return names


def restore_furthest(
    cache_files: CacheFiles,
    prompt: bytes,
    held: int,
    load: Callable[[State], T],
    *,
    with_checkpoint: bool,
    free_bytes: Callable[[], int] = lambda: sys.maxsize,
) -> tuple[T, int] | None:
    """Load the furthest state beyond `held` tokens, if that is quicker than computing it.

    Return what `load` gave and the position. The state ends before the prompt's last token, and
    takes no more memory on its way than `free_bytes` gives. One that the server has only just lost
    is taken from the write queue, without being written.
    """
    wanted = prefix(prompt, length(prompt) - 1)
    queued = _furthest_queued(cache_files, wanted, held, with_checkpoint)
    if queued and queued.nbytes > free_bytes():
        # Memory cannot hold it twice, so it has to come from the disk.
        DISK.write_queue.release([queued.snapshot], write=True)
        queued = None
    beyond = queued.position if queued else held

    for _ in range(_TRIES):
        stored = _furthest_stored(cache_files, wanted, beyond, with_checkpoint, free_bytes)
        if not stored or not cache_files.is_worth_reading(stored.names, stored.position - beyond):
            break
        try:
            loaded = load(_read_stored(cache_files, stored))
        except OSError:
            continue
        except Exception as error:  # the files are whole, and will never load
            log_failure("restoring a prompt cache", error)
            states.forget(cache_files, prompt)
            break
        cache_files.folder.mark_used(stored.names)
        _record_resuming(cache_files, stored.position, held)
        report(source="disk", saved=stored.position - held)
        return loaded, stored.position

    if queued is None:
        return None
    try:
        loaded = load(_read_queued(queued, with_checkpoint))
    except Exception as error:
        log_failure("restoring a prompt cache", error)
        DISK.write_queue.release([queued.snapshot], write=False)
        return None
    _record_resuming(cache_files, queued.position, held)
    report(source="memory", saved=queued.position - held)
    return loaded, queued.position


def _record_resuming(cache_files: CacheFiles, position: int, held: int) -> None:
    record(cache_files.fix_id, "repaired", f"resumed at token {position} in place of {held}")


def _furthest_queued(
    cache_files: CacheFiles, tokens: bytes, held: int, with_checkpoint: bool
) -> _Queued | None:
    """Return the queued state that gets furthest on these tokens, of those worth loading."""
    usable = []
    for snapshot in DISK.write_queue.snapshots:
        if snapshot.cache_files.identity != cache_files.identity:
            continue
        position = common_length(snapshot.tokens, tokens)
        if with_checkpoint:
            position = max((at for at in snapshot.checkpoints if at <= position), default=0)
        queued = _Queued(snapshot, position)
        if _is_worth_loading(queued, held):
            usable.append(queued)
    return max(usable, key=lambda queued: queued.position, default=None)


def _is_worth_loading(queued: _Queued, held: int) -> bool:
    snapshot = queued.snapshot
    cache_files = snapshot.cache_files
    gain = queued.position - held
    if gain <= NEAR or not cache_files.read_cost.favours_reading(queued.nbytes, gain, None):
        return False
    # The files with its first rows may have been evicted since it was made.
    needed_on_disk = min(snapshot.first_row, queued.position)
    return not needed_on_disk or states.reach(cache_files, snapshot.tokens) >= needed_on_disk


def _furthest_stored(
    cache_files: CacheFiles,
    tokens: bytes,
    beyond: int,
    with_checkpoint: bool,
    free_bytes: Callable[[], int],
) -> _Stored | None:
    """Return the files of the furthest state on these tokens that memory has room for."""
    row_files = states.row_files(cache_files, tokens)
    reach = states.reach_of(row_files)
    if reach <= beyond:
        return None
    checkpoints = {}
    if with_checkpoint:
        checkpoints = states.checkpoint_files(cache_files, prefix(tokens, reach))
        positions = list(checkpoints)
    else:
        positions = [match.shared for match in row_files]
    room = free_bytes()
    for position in sorted(positions, reverse=True):
        if position <= beyond:
            break
        stored = _Stored(position, _up_to(row_files, position), checkpoints.get(position))
        if _bytes_to_restore(cache_files, stored) <= room:
            return stored
    return None


def _bytes_to_restore(cache_files: CacheFiles, stored: _Stored) -> int:
    sizes = [label.state_bytes for label in cache_files.labels_of(stored.names)]
    return sum(sizes) + _COPIES_OF_A_FILE * max(sizes, default=0)


def _up_to(row_files: list[Match], position: int) -> list[Match]:
    """Return the first of these files, as many as it takes to reach `position`."""
    needed: list[Match] = []
    for match in row_files:
        if states.reach_of(needed) < position:
            needed.append(match)
    return needed


def _read_stored(cache_files: CacheFiles, stored: _Stored) -> State:
    checkpoint = cache_files.read(stored.checkpoint_file) if stored.checkpoint_file else None
    rows = _read_rows(cache_files, stored.row_files, stored.position)
    return State(stored.position, rows, checkpoint)


def _read_rows(cache_files: CacheFiles, row_files: list[Match], end: int) -> Iterator[Rows]:
    """Yield the rows up to `end`, each once, although the files may overlap."""
    done = 0
    for match in _up_to(row_files, end):
        stop = min(match.shared, end)
        yield Rows(cache_files.read(match.name), done - match.start, stop - match.start)
        done = stop


def _read_queued(queued: _Queued, with_checkpoint: bool) -> State:
    snapshot, position = queued
    checkpoint = b"".join(snapshot.checkpoints[position].encode()) if with_checkpoint else None
    rows = _encode_rows(snapshot, position)
    if snapshot.first_row:
        row_files = states.row_files(snapshot.cache_files, snapshot.tokens)
        on_disk = _read_rows(snapshot.cache_files, row_files, min(snapshot.first_row, position))
        rows = chain(on_disk, rows)
    return State(position, rows, checkpoint)


def _encode_rows(snapshot: Snapshot, end: int) -> Iterator[Rows]:
    step = rows_per_file(snapshot.bytes_per_row)
    for start in range(snapshot.first_row, end, step):
        stop = min(start + step, end)
        yield Rows(b"".join(snapshot.rows(start, stop)), 0, stop - start)
