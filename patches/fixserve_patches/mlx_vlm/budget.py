"""The memory budget of a loaded model, which its requests share with the server's prompt cache."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from fixserve_patches.mlx_vlm.adapter import prefix_cache
from fixserve_patches.shared.memory.admission import Admission
from fixserve_patches.shared.memory.footprint import GROWTH, Bounds
from fixserve_patches.shared.memory.newest import RECENT, main_chat_among
from fixserve_patches.shared.memory.unwritten import free_unwritten


@dataclass
class ModelBudget:
    """Decides how much the prompt cache may hold, and how large a prefill step may be."""

    admission: Admission
    # The server's prompt cache, or None if that is off.
    manager: Any
    usual_step: int
    # Whether the prompt cache goes by this budget alone, and no longer by its own.
    replaces_own_budget: bool
    # The lengths of the states that were stored last, the newest first.
    stored_lengths: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT))

    @property
    def cached_bytes(self) -> int:
        """The bytes that the server's prompt cache holds. It counts them anew, block by block."""
        return int(self.manager.resident_bytes()) if self.manager else 0

    @property
    def newest_bytes(self) -> int:
        """The bytes of the main chat and of all newer states, as the server evicts the oldest."""
        lengths = list(self.stored_lengths)
        newest = lengths[: main_chat_among(lengths) + 1]
        costs = self.admission.footprint.costs
        return sum(costs.state(length + GROWTH) for length in newest)

    def step_size(self, usual: int) -> int:
        """Return the largest prefill step that has room."""
        return self._step_size(usual, self.cached_bytes)

    def _step_size(self, usual: int, cached: int) -> int:
        return self.admission.step_size(usual, newest=min(self.newest_bytes, cached))

    def cache_limit(self, room: Bounds) -> int:
        """Return what the prompt cache may hold. Only its newest state may go beyond the budget."""
        return min(max(room.budget, self.newest_bytes), room.limit)

    def has_room_for(self, tokens: int) -> bool:
        """Return whether so many more tokens can be read and cached without evicting any."""
        cached = self.cached_bytes
        room = self.admission.room_for_caches(self._step_size(self.usual_step, cached))
        return cached + self.admission.footprint.costs.state(tokens) <= room.budget

    def room_while_storing(self) -> Bounds:
        """Return the room for caches as a prompt is stored, when no pass needs a workspace."""
        return self.admission.room_for_caches(1, with_copies=False)

    def make_room(self, starting: Collection[bytes] = ()) -> None:
        """Evict what the running requests leave no room for. The `starting` prompts are new."""
        cached = self.cached_bytes
        room = self.admission.room_for_caches(self._step_size(self.usual_step, cached))
        limit = self.cache_limit(room)
        if self.manager and cached > limit:
            prefix_cache.trim(self.manager, limit)
            cached = self.cached_bytes
        _trim_write_queue(room, cached, starting)
        self.admission.report(cached)

    def trim_write_queue(self, room: Bounds, starting: Collection[bytes] = ()) -> None:
        """Leave the states that wait for the disk only the room that the prompt cache leaves."""
        _trim_write_queue(room, self.cached_bytes, starting)


def _trim_write_queue(room: Bounds, cached: int, starting: Collection[bytes]) -> None:
    free_unwritten(max(room.budget - cached, 0), (), starting)
