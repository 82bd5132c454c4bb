"""Restores a prompt from the disk, or from a state that is still waiting to be written."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from fixserve import record
from fixserve.journal.reporting import report
from fixserve.records import log_failure
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import common_length, length
from fixserve_patches.shared.disk import states
from fixserve_patches.shared.disk.cache_files import CacheFiles
from fixserve_patches.shared.disk.process import DISK
from fixserve_patches.shared.disk.saving import rows_per_file
from fixserve_patches.shared.disk.states import Rows, Snapshot, State

T = TypeVar("T")


def restore_furthest(
    cache_files: CacheFiles,
    prompt: bytes,
    held: int,
    load: Callable[[State], T],
    *,
    with_checkpoint: bool,
) -> tuple[T, int] | None:
    """Load the furthest state beyond `held`, and return what `load` gave and the position.

    A state that the server has only just lost is taken from the backlog, without being written.
    """
    waiting = [
        each
        for each in DISK.write_queue.snapshots
        if each.cache_files.identity == cache_files.identity
    ]
    positions = {each: _position_in(each, prompt, with_checkpoint) for each in waiting}
    usable = [each for each in waiting if _is_worth_loading(each, positions[each], held)]
    snapshot = max(usable, key=positions.__getitem__, default=None)
    position = positions[snapshot] if snapshot else held
    found = states.restore(cache_files, prompt, position, load, with_checkpoint=with_checkpoint)
    if found or snapshot is None:
        return found
    try:
        checkpoint = b"".join(snapshot.checkpoints[position].encode()) if with_checkpoint else None
        loaded = load(State(position, _rows_of(snapshot, position), checkpoint))
    except Exception as error:
        log_failure("restoring a prompt cache", error)
        DISK.write_queue.release([snapshot], write=False)
        return None
    record(cache_files.fix_id, "repaired", f"resumed at token {position} in place of {held}")
    report(source="memory")
    return loaded, position


def _position_in(snapshot: Snapshot, prompt: bytes, with_checkpoint: bool) -> int:
    """Return where a prompt could go on from this state, short of its last token."""
    shared = min(common_length(snapshot.tokens, prompt), length(prompt) - 1)
    places = snapshot.checkpoints if with_checkpoint else [shared]
    return max((at for at in places if at <= shared), default=0)


def _is_worth_loading(snapshot: Snapshot, position: int, held: int) -> bool:
    size = snapshot.row_bytes * position // length(snapshot.tokens)
    if checkpoint := snapshot.checkpoints.get(position):
        size += checkpoint.nbytes
    gain = position - held
    return gain > NEAR and snapshot.cache_files.read_cost.favours_reading(size, gain, None)


def _rows_of(snapshot: Snapshot, end: int) -> Iterator[Rows]:
    step = rows_per_file(snapshot.row_bytes / length(snapshot.tokens))
    for start in range(0, end, step):
        stop = min(start + step, end)
        yield Rows(b"".join(snapshot.rows(start, stop)), 0, stop - start)
