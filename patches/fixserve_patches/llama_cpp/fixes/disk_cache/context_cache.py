"""Keeps the conversations of one `Llama` on disk."""

import threading
import time
import weakref
from collections.abc import Callable, Mapping

from fixserve import record, set_note
from fixserve_patches.llama_cpp.adapter.context_state import (
    contents_of,
    memory_of,
    set_tokens,
    start_over,
    weights_of,
)
from fixserve_patches.llama_cpp.adapter.upstream import Llama, packed_tokens
from fixserve_patches.llama_cpp.fixes.disk_cache import codec
from fixserve_patches.llama_cpp.fixes.disk_cache.unsaved import Unsaved, measure_unsaved
from fixserve_patches.shared.checkpoints.plan import NEAR
from fixserve_patches.shared.checkpoints.tokens import common_length, length, prefix
from fixserve_patches.shared.disk.cache_files import SHORTEST, CacheFiles
from fixserve_patches.shared.disk.pauses import IDLE_SECONDS, Pauses
from fixserve_patches.shared.disk.process import DISK
from fixserve_patches.shared.disk.read_cost import SMALL_BYTES, Speed
from fixserve_patches.shared.disk.restoring import restore_furthest
from fixserve_patches.shared.disk.states import State

_POLL_SECONDS = 0.2
# Losing fewer tokens than these is not worth copying the context while a request waits.
_WORTH_KEEPING = 256
# The next turn may lack the end of a prompt, where a template opens the reply.
_OPENING_TOKENS = 8
_NO_ROOM = "did not save a context, as the memory budget has no room for a copy of it"

# Returns the checkpoints in memory that fit a context with these tokens, by their position.
CheckpointSource = Callable[[Llama, bytes], Mapping[int, bytes]]


def _matches_the_files(llama: Llama) -> bool:
    """Return whether the context is what its tokens alone give, on the model as it was loaded."""
    return weights_of(llama).are_as_loaded and contents_of(llama).is_reproducible


class ContextCache:
    """Saves a context in the pauses between requests, on a thread of its own, and restores it.

    Whoever uses the context holds `lock`. A copy goes in pieces where llama.cpp allows that, and
    stops when a request arrives. Its largest step waits for a pause that is long for its size.
    """

    def __init__(
        self, llama: Llama, cache_files: CacheFiles, pauses: Pauses, checkpoints: CheckpointSource
    ) -> None:
        self.cache_files = cache_files
        self.lock = threading.RLock()
        # Upstream keeps each token's logits outside the saved state. A restore makes them stale.
        self.wants_scores = False
        self.scores_are_stale = False
        self._llama = weakref.ref(llama)
        self._pauses = pauses
        self._checkpoints = checkpoints
        # The thread holds this for as long as it has, or tries for, `lock`.
        self._idle_lock = threading.RLock()
        self._copy_speed = Speed()
        self._idle_needed = 0.0
        self._prompt = b""
        self._request_may_be_saved = False
        # The context is written only while it holds these tokens, or a prefix of them.
        self._public_tokens = b""
        self._has_changed = False
        self._is_open = True
        threading.Thread(target=self._save_in_pauses, name="fixserve-idle", daemon=True).start()

    def admit(self, *, may_be_saved: bool) -> None:
        """Prepare for a request. A private one ends the chance to save what the context holds."""
        with self.lock:
            unsaved = None if may_be_saved else self._unsaved()
            if unsaved and unsaved.copy_bytes <= SMALL_BYTES:
                self._save_now(unsaved)
            self._request_may_be_saved = may_be_saved

    def begin(self, prompt: bytes) -> None:
        """Prepare for a prompt, which may push another conversation out of the one context."""
        shared = common_length(self._prompt, prompt)
        if length(self._prompt) - shared > _WORTH_KEEPING:
            self._save_before_it_is_lost(shared)
        self._prompt = prompt
        self._public_tokens = prompt if self._request_may_be_saved else b""

    def note_use(self) -> None:
        """Note that the context may have changed."""
        self._has_changed = True
        self._idle_needed = 0.0

    def note_reply(self, llama: Llama) -> None:
        """Note that the request has produced output, so that all in the context is its own."""
        if self._request_may_be_saved:
            self._public_tokens = packed_tokens(llama)

    def restore(self, llama: Llama, prompt: bytes, free_bytes: Callable[[], int]) -> None:
        """Load a longer prefix of the prompt than the context holds, as far as memory has room."""
        held = common_length(packed_tokens(llama), prompt)
        if self.wants_scores or length(prompt) - held <= NEAR or not _matches_the_files(llama):
            return
        memory = memory_of(llama)

        def load(state: State) -> None:
            try:
                codec.load(memory, state)
            except (ValueError, RuntimeError):
                start_over(llama)
                raise
            set_tokens(llama, prefix(prompt, state.position))
            self.scores_are_stale = True

        restore_furthest(
            self.cache_files,
            prompt,
            held,
            load,
            with_checkpoint=memory.needs_checkpoints,
            free_bytes=free_bytes,
        )

    def close(self) -> None:
        """Save the context before it is freed, unless a request is still running on it."""
        # This stops a copy in a pause, and waits for it: the context must outlive its last piece.
        with self._pauses.request(), self._idle_lock:
            if self.lock.acquire(timeout=1):
                try:
                    self._save_at_the_end()
                finally:
                    self.lock.release()
            self._is_open = False
        DISK.write_queue.flush()

    def _unsaved(self) -> Unsaved | None:
        """Return what the context holds, if that may be saved and is new. Hold `lock` for this."""
        llama = self._llama()
        if llama is None or not self._has_changed or not self._is_open:
            return None
        tokens = packed_tokens(llama)
        if not SHORTEST <= length(tokens) <= memory_of(llama).length:
            return None
        if not _matches_the_files(llama) or not self._public_tokens.startswith(tokens):
            return None
        return measure_unsaved(llama, tokens, self.cache_files)

    def _save_before_it_is_lost(self, shared: int) -> None:
        """Save the context if that is far cheaper than computing it again, as a request waits."""
        unsaved = self._unsaved()
        if unsaved is None:
            return
        files = self.cache_files
        lost = length(unsaved.tokens) - max(shared, unsaved.on_disk)
        is_cheap = files.read_cost.favours_saving(unsaved.copy_bytes, lost, self._copy_speed)
        if is_cheap and unsaved.file_bytes <= files.allowance.left(files.folder.budget):
            self._save_now(unsaved)

    def _save_at_the_end(self) -> None:
        if unsaved := self._unsaved():
            if not DISK.write_queue.has_room_for(unsaved.copy_bytes):
                DISK.write_queue.flush()
            self._save_now(unsaved)

    def _save_now(self, unsaved: Unsaved) -> None:
        """Copy the context for the write queue with no break, if memory has room for that."""
        if copy := self._prepare_copy(unsaved):
            self._queue_copy(copy, unsaved, may_stop=False)

    def _save_in_pauses(self) -> None:
        while self._is_open and self._llama() is not None:
            time.sleep(_POLL_SECONDS)
            is_idle = self._pauses.idle_seconds > max(IDLE_SECONDS, self._idle_needed)
            if self._has_changed and is_idle:
                self._save_if_due()
            if self._pauses.idle_seconds > min(_POLL_SECONDS, IDLE_SECONDS):
                DISK.write_queue.write_due(lambda: self._pauses.is_busy)

    def _save_if_due(self) -> None:
        """Copy the context for the write queue if this pause allows it, until a request arrives."""
        copy = None
        with self._idle_lock:
            if not self.lock.acquire(blocking=False):
                return
            try:
                unsaved = self._unsaved()
                if unsaved is None:
                    self._has_changed = False
                elif self._is_due(unsaved) and (copy := self._prepare_copy(unsaved)):
                    self._queue_copy(copy, unsaved, may_stop=True)
            finally:
                self.lock.release()
        if copy:  # freeing a large copy takes time, for which no request should wait
            copy.release()

    def _is_due(self, unsaved: Unsaved) -> bool:
        """Return whether this pause is long enough for the copy, and note how long it has to be."""
        files = self.cache_files
        delay = files.allowance.seconds_until(unsaved.file_bytes, files.folder.budget)
        step_seconds = self._copy_speed.seconds_for(unsaved.step_bytes)
        self._idle_needed = self._pauses.idle_needed(unsaved.step_bytes, step_seconds)
        if delay:
            self._idle_needed = max(self._idle_needed, self._pauses.idle_seconds + delay)
        if self._pauses.idle_seconds < self._idle_needed:
            return False
        # Making room would write other states under the lock.
        queue = DISK.write_queue
        superseded = queue.continued_by(files.identity, unsaved.tokens)
        others = queue.nbytes - sum(snapshot.nbytes for snapshot in superseded)
        return not others or others + unsaved.copy_bytes <= queue.room

    def _prepare_copy(self, unsaved: Unsaved) -> codec.ContextCopy | None:
        """Make room in the write queue, and return an empty copy, or None if it cannot fit."""
        self._has_changed = False
        queue = DISK.write_queue
        if unsaved.copy_bytes > queue.room:
            record(self.cache_files.fix_id, "warned", _NO_ROOM, once=True)
            return None
        if not queue.has_room_for(unsaved.copy_bytes):
            superseded = queue.continued_by(self.cache_files.identity, unsaved.tokens)
            queue.release(superseded, write=False)
        if not queue.has_room_for(unsaved.copy_bytes):
            queue.write()
        checkpoints = self._checkpoints(unsaved.llama, unsaved.tokens)
        return codec.ContextCopy(memory_of(unsaved.llama), unsaved.tokens, checkpoints)

    def _queue_copy(self, copy: codec.ContextCopy, unsaved: Unsaved, *, may_stop: bool) -> None:
        """Fill the copy and queue it. With `may_stop`, give up when a request arrives."""

        def must_stop() -> bool:
            return may_stop and self._pauses.is_busy

        began = time.monotonic()
        try:
            if unsaved.rows_per_piece is None:
                copy.copy_whole()
            else:
                # One piece is quickest where a request has to wait for them all.
                step = unsaved.rows_per_piece if may_stop else length(unsaved.tokens)
                if not copy.copy_in_pieces(unsaved.on_disk, step, must_stop):
                    self._has_changed = True
                    return
        except (ValueError, RuntimeError, MemoryError) as error:
            why = str(error) or "memory is short"
            set_note(self.cache_files.fix_id, f"Writes nothing, as {why}.")
            return
        self._copy_speed.note_if_large(unsaved.copy_bytes, time.monotonic() - began)
        snapshot = copy.as_snapshot(self.cache_files)
        snapshot.anchor = min(snapshot.anchor, length(self._prompt) - _OPENING_TOKENS)
        DISK.write_queue.add(snapshot)
