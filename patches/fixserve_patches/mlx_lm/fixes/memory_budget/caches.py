"""Keeps mlx-lm's stored prompt caches and fixserve's checkpoints within the room that is left."""

from dataclasses import dataclass
from itertools import count

from fixserve.host.activation import current_settings
from fixserve_patches.mlx_lm.adapter import store
from fixserve_patches.shared.checkpoints.store import CheckpointStore
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack
from fixserve_patches.shared.memory.footprint import Bounds
from fixserve_patches.shared.memory.newest import newest_of


@dataclass(eq=False)
class _Stored:
    """An entry of the server's store, under its `model` and its `key`."""

    model: object
    key: list[int]
    tokens: bytes
    nbytes: int
    used: int


class Caches:
    """Evicts by the time of the last use. The server's own order would drop the newest first.

    `byte_limit` is --prompt-cache-bytes, which bounds the server's entries.
    """

    def __init__(
        self, prompt_cache: store.Store, checkpoints: CheckpointStore, byte_limit: int | None
    ) -> None:
        self._prompt_cache = prompt_cache
        self._checkpoints = checkpoints
        self._byte_limit = byte_limit
        self._noted: list[_Stored] = []
        self._clock = count()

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
        """Notes an entry that the server has just stored."""
        self._noted.append(_Stored(model, key, pack(key), nbytes, next(self._clock)))

    def note_use(self, model: object, prompt: bytes) -> None:
        """Makes the states that `prompt` starts from the newest."""
        self._checkpoints.nearest(model, prompt)
        entries = [entry for entry in self._entries() if entry.model == model]
        shared = {entry: common_length(entry.tokens, prompt) for entry in entries}
        # An entry of which only the system prompt is shared belongs to another chat.
        for entry in entries:
            is_nearest = shared[entry] == max(shared.values())
            if is_nearest and _is_most_of(shared[entry], entry.tokens):
                entry.used = next(self._clock)

    def is_continued_by(self, prompt: bytes) -> bool:
        """Returns whether `prompt` goes on from the newest conversation."""
        newest = [entry.tokens for entry in newest_of(self._entries())]
        newest += [conversation.tokens for conversation in self._checkpoints.newest]
        longest = max(newest, key=len, default=b"")
        return _is_most_of(common_length(longest, prompt), longest)

    def shrink_to(self, room: Bounds, coming: int = 0) -> None:
        """Evicts down to the budget, but the newest conversation only down to the limit.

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

    def keep_to_flag(self) -> None:
        """Evicts entries down to --prompt-cache-bytes."""
        if self._byte_limit is not None:
            self._evict(self._byte_limit)

    def _evict(self, room: int, spared: list[_Stored] | None = None) -> None:
        entries = self._entries()
        held = _bytes_of(entries)
        newest = newest_of(entries)
        for entry in sorted(entries, key=lambda entry: (entry in newest, entry.used)):
            if held > room and entry not in (spared or ()):
                store.evict(self._prompt_cache, entry.model, entry.key)
                held -= entry.nbytes

    def _entries(self) -> list[_Stored]:
        """The server drops entries by itself too."""
        keys = {id(key) for _, key in store.keys_in(self._prompt_cache)}
        self._noted = [entry for entry in self._noted if id(entry.key) in keys]
        return self._noted


def _bytes_of(entries: list[_Stored]) -> int:
    return sum(entry.nbytes for entry in entries)


def _is_most_of(shared: int, tokens: bytes) -> bool:
    return 2 * shared > length(tokens)
