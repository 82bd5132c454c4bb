"""Keeps mlx-lm's stored prompt caches and fixserve's checkpoints within the room that is left."""

from collections.abc import Collection

from fixserve.host.activation import current_settings
from fixserve_patches.mlx_lm.adapter import store
from fixserve_patches.mlx_lm.adapter.server import Job
from fixserve_patches.mlx_lm.adapter.state import StoredEntry, store_state
from fixserve_patches.shared.checkpoints.tokens import common_length, pack
from fixserve_patches.shared.memory.footprint import Bounds
from fixserve_patches.shared.memory.newest import newest_of
from fixserve_patches.shared.own_caches import is_same_conversation


class Caches:
    """The entries and checkpoints that a job's server holds.

    It evicts by the time of the last use. The server's own order would drop the newest first.
    """

    def __init__(self, job: Job) -> None:
        self._prompt_cache = job.server.prompt_cache
        self._state = store_state(self._prompt_cache)
        self._checkpoints = store.checkpoints_in(job)
        self._byte_limit = store.byte_limit(job)

    @property
    def nbytes(self) -> int:
        """The bytes of all entries and checkpoints."""
        return _bytes_of(self._entries()) + self._checkpoints.nbytes

    @property
    def newest_nbytes(self) -> int:
        """The least that the newest conversation's next turn needs of them."""
        return self._checkpoints.newest_nbytes or _bytes_of(newest_of(self._entries()))

    @property
    def tokens(self) -> list[bytes]:
        """The tokens of each state that is held."""
        return [*(entry.tokens for entry in self._entries()), *self._checkpoints.tokens]

    def note_stored(self, model: object, key: list[int], nbytes: int) -> None:
        """Note an entry that the server has just stored."""
        entry = StoredEntry(model, key, pack(key), nbytes, used=next(self._state.clock))
        self._state.entries.append(entry)

    def note_use(self, model: object, prompt: bytes) -> None:
        """Make the states that `prompt` starts from the newest."""
        self._checkpoints.nearest(model, prompt)
        entries = [entry for entry in self._entries() if entry.model == model]
        shared_lengths = [common_length(entry.tokens, prompt) for entry in entries]
        longest = max(shared_lengths, default=0)
        for entry, shared in zip(entries, shared_lengths, strict=True):
            if shared == longest and is_same_conversation(entry.tokens, prompt):
                entry.used = next(self._state.clock)

    def is_continued_by(self, prompt: bytes) -> bool:
        """Return whether `prompt` goes on from the newest conversation."""
        newest = [entry.tokens for entry in newest_of(self._entries())]
        newest += [conversation.tokens for conversation in self._checkpoints.newest]
        longest = max(newest, key=len, default=b"")
        return is_same_conversation(longest, prompt)

    def shrink_to(self, room: Bounds, coming: int = 0) -> None:
        """Evict down to the budget, but the newest conversation only down to the limit.

        The checkpoints may then grow by `coming` bytes.
        """
        checkpoints = self._checkpoints
        self._evict(room.budget - checkpoints.nbytes, spared=newest_of(self._entries()))
        left = room.budget - _bytes_of(self._entries())
        is_default = current_settings().checkpoint_bytes is None and self._byte_limit is None
        checkpoints.limit_to(
            min(max(left, checkpoints.newest_nbytes), room.limit),
            coming=coming,
            adds_newest_rows=is_default,
        )
        # An entry of a conversation that has checkpoints saves only the reading of its last reply.
        last_room = room.budget if checkpoints.newest else room.limit
        self._evict(last_room - checkpoints.nbytes)

    def keep_to_byte_limit(self) -> None:
        """Evict entries down to --prompt-cache-bytes."""
        if self._byte_limit is not None:
            self._evict(self._byte_limit)

    def _evict(self, room: int, spared: Collection[StoredEntry] = ()) -> None:
        """Evict entries until they fit `room`, with those of the newest conversation last."""
        entries = self._entries()
        held = _bytes_of(entries)
        newest = newest_of(entries)
        for entry in sorted(entries, key=lambda entry: (entry in newest, entry.used)):
            if held > room and entry not in spared:
                store.evict(self._prompt_cache, entry.model, entry.key)
                held -= entry.nbytes

    def _entries(self) -> list[StoredEntry]:
        """Return the entries that the store still has, since it drops some by itself too."""
        keys = {id(key) for _, key in store.keys_in(self._prompt_cache)}
        self._state.entries = [entry for entry in self._state.entries if id(entry.key) in keys]
        return self._state.entries


def _bytes_of(entries: list[StoredEntry]) -> int:
    return sum(entry.nbytes for entry in entries)
