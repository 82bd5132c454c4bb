"""The states of this process that are still to be written."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from fixserve import record, set_note
from fixserve.events import log_failure
from fixserve_patches.features.checkpoints.plan import NEAR
from fixserve_patches.features.checkpoints.tokens import common_length, length
from fixserve_patches.features.disk.shelf import SHORTEST, Shelf
from fixserve_patches.features.disk.states import Snapshot, writes_for

# An agent's next turn often comes sooner, and then takes the place of this one.
IDLE_SECONDS = 2.0
_LONGEST_WAIT_SECONDS = 60.0
_MOST_WHILE_BUSY, _MOST = 6, 24
_LAST_WORK_SECONDS = 20.0
_GLANCE_SECONDS = 0.002


class Backlog:
    """The caller's thread encodes one file at a time, as MLX needs, and another writes it."""

    def __init__(self) -> None:
        self._waiting: dict[Snapshot, float] = {}
        self._current: tuple[Snapshot, Iterator[Callable[[], None]]] | None = None
        self._writing: Future[None] | None = None
        self._writer = ThreadPoolExecutor(1, "fixserve-disk")
        self._lock, self._working = threading.Lock(), threading.RLock()
        self._busy_at = self._ticked_at = 0.0
        self._is_ending = False
        # The bytes that a memory budget leaves for it.
        self.room = sys.maxsize

    @property
    def snapshots(self) -> list[Snapshot]:
        with self._lock:
            return [*self._waiting, *(self._current or ())[:1]]

    @property
    def nbytes(self) -> int:
        return sum(snapshot.nbytes for snapshot in self.snapshots)

    def add(self, new: Snapshot) -> None:
        if length(new.tokens) < SHORTEST:
            return
        since = self._busy_at = time.monotonic()
        with self._lock:
            for old in [*self._waiting]:
                is_alike = (old.shelf.identity, old.source) == (new.shelf.identity, new.source)
                if is_alike and (shared := common_length(old.tokens, new.tokens)) >= old.anchor:
                    since = min(since, self._waiting.pop(old))
                    places = sorted(at for at in old.checkpoints if at <= shared)
                    for at in (*places[:1], *places[-1:]):
                        new.checkpoints.setdefault(at, old.checkpoints[at])
            self._waiting[new] = since
            if len(self._waiting) > _MOST:  # the disk cannot keep up
                del self._waiting[next(iter(self._waiting))]

    def tick(self, *, is_busy: bool, is_wanted: Callable[[], bool]) -> None:
        """For a generation loop to call on each round. It returns once that `is_wanted`."""
        now = self._ticked_at = time.monotonic()
        self._busy_at = now if is_busy else self._busy_at
        if not (self._waiting or self._current):
            return
        waited = now - min(self._waiting.values(), default=0)
        if self._is_ending:
            self.write()
        elif now - self._busy_at > IDLE_SECONDS:
            self.write(is_wanted)
        elif len(self._waiting) > _MOST_WHILE_BUSY or waited > _LONGEST_WAIT_SECONDS:
            self.write(lambda: True)

    def write(self, is_interrupted: Callable[[], bool] = lambda: False) -> None:
        """All of it. With an interruption, only one more file is begun."""
        with self._working:
            while self._is_free(is_interrupted) and self._advance() and not is_interrupted():
                pass

    def write_if_useful(self, shelf: Shelf, prompt: bytes, held: int) -> None:
        """Before a search of the disk, which should find what memory has only just lost."""
        alike = (each for each in self.snapshots if each.shelf.identity == shelf.identity)
        if any(_usable(each, prompt) > held + NEAR for each in alike):
            self.write()

    def release(self, snapshots: Collection[Snapshot], *, write: bool) -> None:
        """Lets go of these states, whose memory is needed. With `write` it saves them first."""
        if write and snapshots:
            self.write()
        with self._lock:
            for snapshot in snapshots:
                self._waiting.pop(snapshot, None)
            if self._current and self._current[0] in snapshots:
                self._current = None

    def clear(self) -> None:
        with self._lock:
            self._waiting.clear()
            self._current = None

    def wait_for_the_loop(self) -> None:
        """At the end of the process. A loop that is stuck in a request is not waited for."""
        self._is_ending, began = True, time.monotonic()
        while self.snapshots and (now := time.monotonic()) < began + _LAST_WORK_SECONDS:
            if self._writing is None and now > max(self._ticked_at, began) + 1:
                return
            time.sleep(0.01)

    def _is_free(self, is_interrupted: Callable[[], bool]) -> bool:
        while (writing := self._writing) and not writing.done():
            if is_interrupted():
                return False
            wait([writing], _GLANCE_SECONDS)
        self._writing, self._ticked_at = None, time.monotonic()
        return True

    def _advance(self) -> bool:
        with self._lock:
            if self._current is None and self._waiting:
                del self._waiting[first := next(iter(self._waiting))]
                self._current = first, writes_for(first)
            if (current := self._current) is None:
                return False
        try:
            job = next(current[1], None)
        except Exception as error:
            log_failure("encoding a prompt cache", error)
            set_note(current[0].shelf.fix_id, "This model's state cannot be written to disk.")
            job = None
        if job is None:
            self._current = None
        elif threading.main_thread().is_alive():
            self._writing = self._writer.submit(self._run, job, current[0].shelf.fix_id)
        else:  # Python is shutting down, and takes no more jobs
            self._run(job, current[0].shelf.fix_id)
        return True

    def _run(self, job: Callable[[], None], fix_id: str) -> None:
        try:
            job()
        except OSError as error:
            self._current = None
            record(fix_id, "warned", f"did not write a prompt cache: {error.strerror}", once=True)


def _usable(snapshot: Snapshot, prompt: bytes) -> int:
    shared = common_length(snapshot.tokens, prompt)
    places = snapshot.checkpoints or [shared]
    return max((at for at in places if at <= shared), default=0)


def before_signals_end_the_process(last_work: Callable[[], None]) -> None:
    def end(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:
            last_work()
        finally:
            signal.raise_signal(number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        is_own = threading.current_thread() is threading.main_thread()
        if is_own and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, end)


BACKLOG = Backlog()
