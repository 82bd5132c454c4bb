"""A conversation's state as files: its rows in stretches, and a file for each checkpoint.

A later turn adds only its own rows and checkpoints, and chats share the files of a common start.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from fixserve.events import log_failure, record
from fixserve.host.activation import current_settings
from fixserve.status.telling import tell
from fixserve_patches.features.checkpoints.tokens import length, prefix
from fixserve_patches.features.disk.folder import Folder
from fixserve_patches.features.disk.identity import digest
from fixserve_patches.features.disk.shelf import Match, Shelf

T = TypeVar("T")

_SMALLEST_FILE, _LARGEST_FILE = 2**20, 2**25
_MOST_ROWS = 4096
_TRIES = 3


def open_shelf(fix_id: str, model: str, *identity: object) -> Shelf:
    """For a server in this process. Which fixes are on may change its states too."""
    settings, about = current_settings(), {"server": fix_id.partition(".")[0], "model": model}
    own = digest(fix_id, sorted(settings.only), sorted(settings.disable), *identity)
    return Shelf(Folder(settings.disk_cache_bytes or 0), own, fix_id, about)


class Checkpoint(NamedTuple):
    nbytes: int
    encode: Callable[[], bytes]


@dataclass(eq=False)
class Snapshot:
    """What a server holds of some `tokens`. `rows` encodes a stretch of its `row_bytes`.

    A later one of the same `source` that shares all up to the `anchor` takes its place.
    """

    shelf: Shelf
    tokens: bytes
    anchor: int
    rows: Callable[[int, int], bytes]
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


def writes_for(snapshot: Snapshot) -> Iterator[Callable[[], None]]:
    """A job for each file that is missing. Making a job encodes, and running it writes."""
    shelf, tokens = snapshot.shelf, snapshot.tokens
    per_row, room = max(snapshot.row_bytes / length(tokens), 1), 0.9 * shelf.folder.budget
    # The system prompt's and the last two serve the most, and the others only an edit.
    places = sorted(snapshot.checkpoints)
    chosen, end = list[int](), 0 if places else min(length(tokens), int(room / per_row))
    for at in dict.fromkeys([*places[:1], *places[::-1]]):
        needed = snapshot.checkpoints[at].nbytes + max(at - end, 0) * per_row
        if needed <= room - (shelf.folder.budget / 2 if len(chosen) > 2 else 0):
            chosen, end, room = [*chosen, at], max(end, at), room - needed
    chain, held = _chain(shelf, tokens), _checkpoints(shelf, tokens)
    shelf.folder.mark_used([*(match.name for match in chain), *held.values()])
    step = max(min(int(_file_bytes() / per_row), _MOST_ROWS), 1)
    for start in range(chain[-1].shared if chain else 0, end, step):
        stop = min(start + step, end)
        yield partial(shelf.write, "rows", prefix(tokens, stop), start, snapshot.rows(start, stop))
    for at in (at for at in chosen if at not in held):
        encoded = snapshot.checkpoints[at].encode()
        yield partial(shelf.write, "checkpoint", prefix(tokens, at), at, encoded)
    held = _checkpoints(shelf, tokens)
    kept = (held[at] for at in chosen[:3] if at in held)
    shelf.folder.mark_used([*(match.name for match in _chain(shelf, tokens)), *kept])


def _file_bytes() -> int:
    """A file is in memory a few times over while it is written or read."""
    share = (current_settings().memory_bytes or 2**62) // 128
    return min(max(share, _SMALLEST_FILE), _LARGEST_FILE)


def reach(shelf: Shelf, tokens: bytes) -> int:
    """How many of their rows are on disk."""
    return max((match.shared for match in _chain(shelf, tokens)), default=0)


def restore(
    shelf: Shelf, prompt: bytes, held: int, load: Callable[[State], T], *, with_checkpoint: bool
) -> tuple[T, int] | None:
    """Loads the furthest state short of the prompt's last token, if that beats computing.

    Returns what `load` gave, and the position. Whatever else that raises, the files go.
    """
    start = prefix(prompt, length(prompt) - 1)
    for _ in range(_TRIES):  # a damaged file is gone the next time
        chain, checkpoint = _chain(shelf, start), None
        position = chain[-1].shared if chain else 0
        if with_checkpoint:
            usable = _checkpoints(shelf, prefix(start, position))
            checkpoint = usable.get(position := max(usable, default=0))
        begins = [0, *(match.shared for match in chain)]
        parts = [(m, begin) for m, begin in zip(chain, begins, strict=False) if begin < position]
        names = [match.name for match, _ in parts] + ([checkpoint] if checkpoint else [])
        if position <= held or not shelf.is_worth_reading(names, position - held):
            return None
        try:
            rows = (
                Rows(shelf.read(m.name), begin - m.start, min(m.shared, position) - m.start)
                for m, begin in parts
            )
            loaded = load(State(position, rows, shelf.read(checkpoint) if checkpoint else None))
        except OSError:
            continue
        except Exception as error:
            log_failure("restoring a prompt cache", error)
            forget(shelf, prompt)
            return None
        shelf.folder.mark_used(names)
        record(shelf.fix_id, "repaired", f"resumed at token {position} in place of {held}")
        tell(source="disk")
        return loaded, position
    return None


def forget(shelf: Shelf, prompt: bytes) -> None:
    """All that this prompt would be restored from."""
    for name in (*(m.name for m in _chain(shelf, prompt)), *_checkpoints(shelf, prompt).values()):
        shelf.folder.remove(name)


def _chain(shelf: Shelf, tokens: bytes) -> list[Match]:
    """Files of rows, each of which reaches further than the one before, with no gap."""
    chain, covered = [], 0
    for match in sorted(shelf.matches(tokens, "rows"), key=lambda m: (m.start, -m.shared, m.end)):
        if match.start <= covered < match.shared:
            chain.append(match)
            covered = match.shared
    return chain


def _checkpoints(shelf: Shelf, tokens: bytes) -> dict[int, str]:
    return {match.end: match.name for match in shelf.matches(tokens, "checkpoint")}
