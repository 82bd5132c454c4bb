"""The states of this process that are still to be written."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass

from fixserve import record, set_note
from fixserve.records import log_failure
from fixserve_patches.shared.checkpoints.tokens import common_length, length
from fixserve_patches.shared.disk.cache_files import SHORTEST
from fixserve_patches.shared.disk.pauses import IDLE_SECONDS
from fixserve_patches.shared.disk.saving import Plan, Step, UnfinishedFile, plan_for, steps_for
from fixserve_patches.shared.disk.states import Snapshot

# A server that is never idle for long then writes in its short pauses, once a reply has gone out.
_LONGEST_WAIT_SECONDS = 60.0
_SHORT_PAUSE_SECONDS = 0.05
# With this many states waiting, short pauses are used too, and only so many bytes are held.
_MANY = 6
_MOST_BYTES_OF_MANY = 2**30
_MOST = 24
# The folder takes a file that has not changed for twice as long for an abandoned one.
_STALE_SECONDS = 60.0
_LAST_WORK_SECONDS = 20.0
# A generation loop that has not ticked for this long is stuck in a request.
_STUCK_SECONDS = 1.0
_POLL_SECONDS = 0.002


@dataclass
class _Waiting:
    """A state has waited `since` then, and the allowance has no room for it before `due`."""

    since: float
    due: float = 0.0


@dataclass
class _Save:
    """The writing of one state. `seconds` is the time that its steps have taken."""

    snapshot: Snapshot
    size: int
    steps: Iterator[Step]
    stepped_at: float
    file: UnfinishedFile | None = None
    seconds: float = 0.0


class WriteQueue:
    """Writes states while no request wants the server, and within the hour's allowance.

    The caller's thread encodes one small piece at a time, as MLX needs, and another writes it.
    """

    def __init__(self) -> None:
        self._waiting: dict[Snapshot, _Waiting] = {}
        self._save: _Save | None = None
        # The step on the other thread. It gives its seconds, or None if it has failed.
        self._writing: Future[float | None] | None = None
        self._writer = ThreadPoolExecutor(1, "fixserve-disk")
        # `_lock` guards `_waiting`, and `_working` the save.
        self._lock = threading.Lock()
        self._working = threading.RLock()
        # This many threads are waiting to take over from one that writes in a pause.
        self._other_threads = 0
        self._busy_at = 0.0
        self._ticked_at = 0.0
        self._is_ending = False
        # A memory budget leaves this many bytes for the queue.
        self.room = sys.maxsize

    @property
    def snapshots(self) -> list[Snapshot]:
        """The states whose memory it holds, the oldest first."""
        with self._lock:
            return list(self._waiting)

    @property
    def nbytes(self) -> int:
        """The memory that those states hold."""
        return sum(snapshot.nbytes for snapshot in self.snapshots)

    def has_room_for(self, size: int) -> bool:
        """Return whether the memory budget leaves room for another state of this size."""
        return self.nbytes + size <= self.room

    def add(self, new: Snapshot) -> None:
        """Have a state written later, in the place of those that it continues."""
        if length(new.tokens) < SHORTEST:
            return
        since = time.monotonic()
        self._busy_at = since
        with self._taking_over():
            for old in self.continued_by(new.cache_files.identity, new.tokens, new.source):
                since = min(since, self._waiting[old].since)
                _inherit_checkpoints(new, old)
                self._drop(old)
            with self._lock:
                self._waiting[new] = _Waiting(since)
            while self._is_too_long():
                self._drop(self.snapshots[0])

    def continued_by(self, identity: str, tokens: bytes, source: object = None) -> list[Snapshot]:
        """Return the states whose place a state of these tokens would take."""
        return [
            old
            for old in self.snapshots
            if old.cache_files.identity == identity
            and old.source == source
            and common_length(old.tokens, tokens) >= old.anchor
        ]

    def tick(self, *, is_busy: bool, is_wanted: Callable[[], bool]) -> None:
        """Write what is due. A generation loop calls this on each round.

        It writes nothing while the server `is_busy`, and returns as soon as it `is_wanted`.
        """
        now = time.monotonic()
        self._ticked_at = now
        if is_busy:
            self._busy_at = now
        if not self._waiting:
            return
        if self._is_ending:
            self.flush()
        elif not is_busy and now - self._busy_at > self._pause_needed(now):
            self.write_due(is_wanted)

    def write_due(self, is_wanted: Callable[[], bool]) -> None:
        """Write what the allowance has room for, and return as soon as the server `is_wanted`."""

        def must_yield() -> bool:
            return bool(self._other_threads) or is_wanted()

        with self._working:
            while self._wait_for_the_writer(must_yield) and (self._save or self._begin_due()):
                self._step()

    def release(self, snapshots: Collection[Snapshot], *, write: bool) -> None:
        """Let go of these states, whose memory is needed.

        With `write` it first saves those that the allowance has room for, and that are far cheaper
        to save than to compute again. A request waits for that.
        """
        with self._taking_over():
            for snapshot in list(snapshots):
                if write and snapshot in self._waiting:
                    self._write_now(snapshot, is_final=False)
                self._drop(snapshot)

    def write(self) -> None:
        """Let go of all states, and save those that are worth it."""
        self.release(self.snapshots, write=True)

    def flush(self) -> None:
        """Save all states, whatever the allowance. This is for an exit or a change of model."""
        with self._taking_over():
            for snapshot in reversed(self.snapshots):  # an exit has only so much time
                self._write_now(snapshot, is_final=True)
                self._drop(snapshot)
            self._wait_for_the_writer()

    def clear(self) -> None:
        """Let go of all states, and save none."""
        self.release(self.snapshots, write=False)

    def wait_for_the_loop(self) -> None:
        """Wait at the end of the process while the generation loop saves all states.

        A loop that is stuck in a request is not waited for.
        """
        self._is_ending = True
        began = time.monotonic()
        while self.snapshots:
            now = time.monotonic()
            is_stuck = self._writing is None and now > max(self._ticked_at, began) + _STUCK_SECONDS
            if is_stuck or now >= began + _LAST_WORK_SECONDS:
                return
            time.sleep(0.01)

    @contextmanager
    def _taking_over(self) -> Iterator[None]:
        """Have a thread that writes in a pause stop at once, and hold `_working`."""
        with self._lock:
            self._other_threads += 1
        with self._working:
            with self._lock:
                self._other_threads -= 1
            yield

    def _is_too_long(self) -> bool:
        count = len(self._waiting)
        return count > _MOST or (count > _MANY and self.nbytes > _MOST_BYTES_OF_MANY)

    def _pause_needed(self, now: float) -> float:
        """Return how long the server must have been idle before anything is written."""
        with self._lock:
            oldest = min((waiting.since for waiting in self._waiting.values()), default=now)
        is_overdue = len(self._waiting) >= _MANY or now - oldest > _LONGEST_WAIT_SECONDS
        return min(_SHORT_PAUSE_SECONDS, IDLE_SECONDS) if is_overdue else IDLE_SECONDS

    def _begin_due(self) -> bool:
        """Begin to save the oldest state that the allowance has room for, if there is one."""
        now = time.monotonic()
        for snapshot in self.snapshots:
            if self._waiting[snapshot].due > now:
                continue
            plan = plan_for(snapshot)
            cache_files = snapshot.cache_files
            delay = cache_files.allowance.seconds_until(plan.nbytes, cache_files.folder.budget)
            if delay:
                self._waiting[snapshot].due = now + delay
                continue
            self._begin(snapshot, plan)
            return True
        return False

    def _begin(self, snapshot: Snapshot, plan: Plan) -> None:
        self._save = _Save(snapshot, plan.nbytes, steps_for(snapshot, plan), time.monotonic())

    def _write_now(self, snapshot: Snapshot, *, is_final: bool) -> None:
        """Save a state while the caller waits. Unless it `is_final`, only if that is worth it."""
        cache_files = snapshot.cache_files
        plan = plan_for(snapshot, is_final=is_final)
        fits = plan.nbytes <= cache_files.allowance.left(cache_files.folder.budget)
        is_cheap = cache_files.read_cost.favours_saving(plan.nbytes, plan.tokens_gained)
        if not plan.files or not (is_final or (fits and is_cheap)):
            return
        self._abandon_save()
        self._wait_for_the_writer()
        self._begin(snapshot, plan)
        while self._wait_for_the_writer() and self._save:
            self._step()

    def _wait_for_the_writer(self, is_wanted: Callable[[], bool] = lambda: False) -> bool:
        """Return True once the last step has been written, or False once the server is wanted."""
        while not is_wanted():
            if self._writing and not wait([self._writing], _POLL_SECONDS).done:
                continue
            writing = self._writing
            self._writing = None
            self._ticked_at = time.monotonic()
            if writing and self._save:
                seconds = writing.result()
                if seconds is None:
                    self._drop(self._save.snapshot)
                else:
                    self._save.seconds += seconds
            return True
        return False

    def _step(self) -> None:
        """Encode the next piece of the save, and hand it to the other thread."""
        save = self._save
        assert save is not None
        cache_files = save.snapshot.cache_files
        began = time.monotonic()
        if began - save.stepped_at > _STALE_SECONDS:
            self._abandon_save()
            return
        try:
            step = next(save.steps, None)
        except Exception as error:
            log_failure("encoding a prompt cache", error)
            set_note(cache_files.fix_id, "This model's state cannot be written to disk.")
            self._drop(save.snapshot)
            return
        save.stepped_at = time.monotonic()
        save.seconds += save.stepped_at - began
        if step is None:
            cache_files.read_cost.writing.note_if_large(save.size, save.seconds)
            save.file = None
            self._drop(save.snapshot)
        else:
            save.file = step.file
            self._submit(step.run, cache_files.fix_id)

    def _drop(self, snapshot: Snapshot) -> None:
        if self._save and self._save.snapshot is snapshot:
            self._abandon_save()
        with self._lock:
            self._waiting.pop(snapshot, None)

    def _abandon_save(self) -> None:
        """Give up the file that is being written. The finished ones serve a later save."""
        save = self._save
        self._save = None
        if save and save.file:
            self._submit(save.file.discard, save.snapshot.cache_files.fix_id)

    def _submit(self, job: Callable[[], None], fix_id: str) -> None:
        try:
            self._writing = self._writer.submit(_timed, job, fix_id)
        except RuntimeError:  # Python is shutting down, and takes no more jobs
            if self._writing:
                wait([self._writing])
            self._writing = Future()
            self._writing.set_result(_timed(job, fix_id))


def _inherit_checkpoints(new: Snapshot, old: Snapshot) -> None:
    """Give a state the first and the last checkpoint that it shares with the one it replaces."""
    shared = common_length(old.tokens, new.tokens)
    positions = [at for at in old.checkpoints if at <= shared]
    if positions:
        for at in (min(positions), max(positions)):
            new.checkpoints.setdefault(at, old.checkpoints[at])


def _timed(job: Callable[[], None], fix_id: str) -> float | None:
    """Run a job, and return its seconds, or None if it has failed."""
    began = time.monotonic()
    try:
        job()
    except OSError as error:
        record(fix_id, "warned", f"did not write a prompt cache: {error.strerror}", once=True)
        return None
    except Exception as error:
        log_failure("writing a prompt cache", error)
        return None
    return time.monotonic() - began


def before_signals_end_the_process(last_work: Callable[[], None]) -> None:
    """Run `last_work` before SIGTERM or SIGHUP ends the process, unless they have handlers."""

    def end(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:
            last_work()
        finally:
            signal.raise_signal(number)

    if threading.current_thread() is not threading.main_thread():  # no other may set a handler
        return
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, end)
