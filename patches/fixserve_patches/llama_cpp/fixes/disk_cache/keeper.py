"""Keeps the conversations of one `Llama` on disk."""

import threading
import time
import weakref

from fixserve import set_note
from fixserve_patches.features.checkpoints.plan import NEAR
from fixserve_patches.features.checkpoints.tokens import common_length, length, prefix
from fixserve_patches.features.disk import states
from fixserve_patches.features.disk.backlog import BACKLOG, IDLE_SECONDS
from fixserve_patches.features.disk.shelf import SHORTEST, Shelf
from fixserve_patches.llama_cpp.adapter.contents import Contents, set_tokens
from fixserve_patches.llama_cpp.adapter.memory import Memory, start_over
from fixserve_patches.llama_cpp.adapter.upstream import Llama, packed_tokens
from fixserve_patches.llama_cpp.adapter.weights import Weights
from fixserve_patches.llama_cpp.fixes.disk_cache import codec

_GLANCE_SECONDS = 0.2
# Losing fewer tokens than these is not worth copying the context while a request waits.
_WORTH_KEEPING = 256


def _matches_the_files(llama: Llama) -> bool:
    """The files are named by the tokens alone, and belong to the model as it was loaded."""
    return Weights.of(llama).are_as_loaded and Contents.of(llama).is_reproducible


class ContextKeeper:
    """Whoever uses the context holds `lock`. A thread of its own writes in between."""

    def __init__(self, llama: Llama, shelf: Shelf) -> None:
        self._llama, self.shelf = weakref.ref(llama), shelf
        self.lock = threading.RLock()
        self._used_at = 0.0
        self.wants_scores = self.scores_are_stale = False
        self._prompt = b""
        self._request_may_be_saved = False
        # The context is written only while it holds these tokens, or a prefix of them.
        self._public_tokens = b""
        self._has_changed = False
        self._is_open = True
        threading.Thread(target=self._watch, name="fixserve-idle", daemon=True).start()

    def note_use(self) -> None:
        self._used_at, self._has_changed = time.monotonic(), True

    def admit(self, *, may_be_saved: bool) -> None:
        """Prepare for a request. A private one ends the chance to save what the context holds."""
        with self.lock:
            if not may_be_saved:
                self._save_before_it_is_lost()
                self._public_tokens = b""
            self._request_may_be_saved = may_be_saved

    def note_reply(self, llama: Llama) -> None:
        """Note that the request has produced output, so that all in the context is its own."""
        if self._request_may_be_saved:
            self._public_tokens = packed_tokens(llama)

    def begin(self, prompt: bytes) -> None:
        """There is one context, and this prompt may push another conversation out of it."""
        if length(self._prompt) - common_length(self._prompt, prompt) > _WORTH_KEEPING:
            self._save_before_it_is_lost()
        self._prompt = prompt
        self._public_tokens = prompt if self._request_may_be_saved else b""

    def _save_before_it_is_lost(self) -> None:
        self.take_snapshot()
        if BACKLOG.nbytes > BACKLOG.room:
            BACKLOG.write()

    def restore(self, llama: Llama, prompt: bytes, held: int) -> None:
        """If the disk gets further than `held`."""
        if self.wants_scores or length(prompt) - held <= NEAR or not _matches_the_files(llama):
            return
        memory, shelf = Memory.of(llama), self.shelf
        BACKLOG.write_if_useful(shelf, prompt, held)

        def load(state: states.State) -> None:
            try:
                codec.load(memory, state)
            except (ValueError, RuntimeError):
                start_over(llama)
                raise
            set_tokens(llama, prefix(prompt, state.position))
            self.scores_are_stale = True

        states.restore(shelf, prompt, held, load, with_checkpoint=memory.needs_checkpoints)

    def take_snapshot(self) -> None:
        with self.lock:
            has_changed, self._has_changed = self._has_changed, False
            if not (has_changed and self._is_open and (llama := self._llama())):
                return
            memory, tokens = Memory.of(llama), packed_tokens(llama)
            if not SHORTEST <= length(tokens) <= memory.length or not _matches_the_files(llama):
                return
            if not self._public_tokens.startswith(tokens):
                return
            switcher = getattr(llama, "fixserve_switcher", None)
            checkpoints = switcher.checkpoints_for(tokens) if switcher else {}
            if not memory.needs_checkpoints and states.reach(self.shelf, tokens) == length(tokens):
                return
            try:
                BACKLOG.add(codec.snapshot_of(self.shelf, memory, tokens, checkpoints))
            except (ValueError, RuntimeError, MemoryError) as error:
                set_note(self.shelf.fix_id, f"Writes nothing, as {error or 'memory is short'}.")

    def close(self) -> None:
        """Before the context goes. A request that is still running is not waited for."""
        if self.lock.acquire(timeout=1):
            try:
                self.take_snapshot()
                self._is_open = False
            finally:
                self.lock.release()
        BACKLOG.write()

    def _watch(self) -> None:
        while self._is_open and self._llama() is not None:
            time.sleep(_GLANCE_SECONDS)
            is_idle = time.monotonic() - self._used_at > IDLE_SECONDS
            if self._has_changed and is_idle and self.lock.acquire(blocking=False):
                try:
                    self.take_snapshot()
                finally:
                    self.lock.release()
            BACKLOG.write()
