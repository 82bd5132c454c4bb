"""Keeps the conversations of one `Llama` on disk."""

import threading
import time
import weakref
from typing import NamedTuple

from fixserve import record, set_note
from fixserve_patches.llama_cpp.adapter.contents import Contents, set_tokens
from fixserve_patches.llama_cpp.adapter.memory import Memory, start_over
from fixserve_patches.llama_cpp.adapter.upstream import Llama, packed_tokens
from fixserve_patches.llama_cpp.adapter.weights import Weights
from fixserve_patches.llama_cpp.fixes.disk_cache import codec
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import common_length, length, prefix
from fixserve_patches.shared.disk import states
from fixserve_patches.shared.disk.cache_files import SHORTEST, CacheFiles
from fixserve_patches.shared.disk.pauses import IDLE_SECONDS, Pauses
from fixserve_patches.shared.disk.process import DISK
from fixserve_patches.shared.disk.read_cost import SMALL_BYTES, Speed
from fixserve_patches.shared.disk.restoring import restore_furthest

_GLANCE_SECONDS = 0.2
# Losing fewer tokens than these is not worth copying the context while a request waits.
_WORTH_KEEPING = 256
# The next turn may lack the end of a prompt, where a template opens the reply.
_OPENING_TOKENS = 8
_NO_ROOM = "did not save a context, as the memory budget has no room for a copy of it"

# Those between the requests to any model of this process.
PAUSES = Pauses()


class _Unsaved(NamedTuple):
    """What the context holds. The disk has the rows of the first `on_disk` of its `tokens`.

    A snapshot would take `copy_bytes` of memory, and about `file_bytes` would be written.
    """

    llama: Llama
    tokens: bytes
    on_disk: int
    copy_bytes: int
    file_bytes: int


def _matches_the_files(llama: Llama) -> bool:
    """The files are named by the tokens alone, and belong to the model as it was loaded."""
    return Weights.of(llama).are_as_loaded and Contents.of(llama).is_reproducible


class ContextCache:
    """Whoever uses the context holds `lock`. A thread of its own writes in between.

    llama.cpp can only copy a whole context, and cannot be interrupted in that. So the copy waits
    for a pause that is long for its size.
    """

    def __init__(self, llama: Llama, cache_files: CacheFiles) -> None:
        self._llama, self.cache_files = weakref.ref(llama), cache_files
        self.lock = threading.RLock()
        self._copying = Speed()
        self._idle_needed = 0.0
        self.wants_scores = self.scores_are_stale = False
        self._prompt = b""
        self._request_may_be_saved = False
        # The context is written only while it holds these tokens, or a prefix of them.
        self._public_tokens = b""
        self._has_changed = False
        self._is_open = True
        threading.Thread(target=self._watch, name="fixserve-idle", daemon=True).start()

    def note_use(self) -> None:
        """Note that the context may have changed."""
        self._has_changed = True
        self._idle_needed = 0.0

    def admit(self, *, may_be_saved: bool) -> None:
        """Prepare for a request. A private one ends the chance to save what the context holds."""
        with self.lock:
            unsaved = None if may_be_saved else self._unsaved()
            if unsaved and unsaved.copy_bytes <= SMALL_BYTES:
                self._take_snapshot(unsaved)
            self._request_may_be_saved = may_be_saved

    def note_reply(self, llama: Llama) -> None:
        """Note that the request has produced output, so that all in the context is its own."""
        if self._request_may_be_saved:
            self._public_tokens = packed_tokens(llama)

    def begin(self, prompt: bytes) -> None:
        """There is one context, and this prompt may push another conversation out of it."""
        shared = common_length(self._prompt, prompt)
        if length(self._prompt) - shared > _WORTH_KEEPING and (unsaved := self._unsaved()):
            self._save_before_it_is_lost(unsaved, shared)
        self._prompt = prompt
        self._public_tokens = prompt if self._request_may_be_saved else b""

    def _save_before_it_is_lost(self, unsaved: _Unsaved, shared: int) -> None:
        """A request waits for this copy, so it has to be far cheaper than computing again."""
        lost = length(unsaved.tokens) - max(shared, unsaved.on_disk)
        is_cheap = self.cache_files.read_cost.favours_saving(
            unsaved.copy_bytes, lost, self._copying
        )
        if is_cheap and unsaved.file_bytes <= DISK.allowance.left(self.cache_files.folder.budget):
            self._take_snapshot(unsaved)

    def restore(self, llama: Llama, prompt: bytes, held: int) -> None:
        """If the disk gets further than `held`."""
        if self.wants_scores or length(prompt) - held <= NEAR or not _matches_the_files(llama):
            return
        memory, cache_files = Memory.of(llama), self.cache_files

        def load(state: states.State) -> None:
            try:
                codec.load(memory, state)
            except (ValueError, RuntimeError):
                start_over(llama)
                raise
            set_tokens(llama, prefix(prompt, state.position))
            self.scores_are_stale = True

        restore_furthest(cache_files, prompt, held, load, with_checkpoint=memory.needs_checkpoints)

    def close(self) -> None:
        """Before the context goes. A request that is still running is not waited for."""
        if self.lock.acquire(timeout=1):
            try:
                if unsaved := self._unsaved():
                    if DISK.write_queue.nbytes + unsaved.copy_bytes > DISK.write_queue.room:
                        DISK.write_queue.flush()
                    self._take_snapshot(unsaved)
                self._is_open = False
            finally:
                self.lock.release()
        DISK.write_queue.flush()

    def _unsaved(self) -> _Unsaved | None:
        """Return what the context holds, if that may be saved and is new. Hold `lock` for this."""
        if not (self._has_changed and self._is_open and (llama := self._llama())):
            return None
        memory, tokens = Memory.of(llama), packed_tokens(llama)
        if not SHORTEST <= length(tokens) <= memory.length or not _matches_the_files(llama):
            return None
        if not self._public_tokens.startswith(tokens):
            return None
        on_disk = states.reach(self.cache_files, tokens)
        if not memory.needs_checkpoints and on_disk == length(tokens):
            return None
        whole = memory.whole_size()
        checkpoint = memory.checkpoint_size() if memory.needs_checkpoints else 0
        new_rows = (whole - checkpoint) * (length(tokens) - on_disk) // length(tokens)
        # Older builds copy the whole state for a checkpoint, and the file gets only its end.
        file_bytes = new_rows + checkpoint if checkpoint < whole else 0
        file_bytes = min(file_bytes, self.cache_files.folder.budget // 2)
        return _Unsaved(llama, tokens, on_disk, whole + 2 * checkpoint, file_bytes)

    def _take_snapshot(self, unsaved: _Unsaved) -> None:
        """Copy the context for the backlog, if memory has room for that."""
        self._has_changed = False
        if unsaved.copy_bytes > DISK.write_queue.room:
            record(self.cache_files.fix_id, "warned", _NO_ROOM, once=True)
            return
        llama, tokens = unsaved.llama, unsaved.tokens
        if DISK.write_queue.nbytes + unsaved.copy_bytes > DISK.write_queue.room:
            DISK.write_queue.release(
                DISK.write_queue.continued_by(self.cache_files.identity, tokens), write=False
            )
        if DISK.write_queue.nbytes + unsaved.copy_bytes > DISK.write_queue.room:
            DISK.write_queue.write()
        switcher = getattr(llama, "fixserve_switcher", None)
        checkpoints = switcher.checkpoints_for(tokens) if switcher else {}
        began = time.monotonic()
        try:
            snapshot = codec.snapshot_of(self.cache_files, Memory.of(llama), tokens, checkpoints)
        except (ValueError, RuntimeError, MemoryError) as error:
            set_note(self.cache_files.fix_id, f"Writes nothing, as {error or 'memory is short'}.")
            return
        self._copying.note_if_large(unsaved.copy_bytes, time.monotonic() - began)
        snapshot.anchor = min(snapshot.anchor, length(self._prompt) - _OPENING_TOKENS)
        DISK.write_queue.add(snapshot)

    def _take_snapshot_if_due(self) -> None:
        """Copy the context if this pause is long enough, or else note how long it has to be."""
        if (unsaved := self._unsaved()) is None:
            self._has_changed = False
            return
        size, idle = unsaved.copy_bytes, PAUSES.idle_seconds
        delay = DISK.allowance.seconds_until(unsaved.file_bytes, self.cache_files.folder.budget)
        needed = PAUSES.idle_needed(size, self._copying.seconds_for(size))
        self._idle_needed = max(needed, idle + delay)
        if PAUSES.idle_seconds < self._idle_needed:
            return
        # Making room would write other states under the lock.
        superseded = DISK.write_queue.continued_by(self.cache_files.identity, unsaved.tokens)
        others = DISK.write_queue.nbytes - sum(snapshot.nbytes for snapshot in superseded)
        if not others or others + size <= DISK.write_queue.room:
            self._take_snapshot(unsaved)

    def _watch(self) -> None:
        while self._is_open and self._llama() is not None:
            time.sleep(_GLANCE_SECONDS)
            is_idle = PAUSES.idle_seconds > max(IDLE_SECONDS, self._idle_needed)
            if self._has_changed and is_idle and self.lock.acquire(blocking=False):
                try:
                    self._take_snapshot_if_due()
                finally:
                    self.lock.release()
            if PAUSES.idle_seconds > min(_GLANCE_SECONDS, IDLE_SECONDS):
                DISK.write_queue.write_due(lambda: PAUSES.is_busy)
