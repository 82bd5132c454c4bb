"""The checkpoints of one prompt, taken as a server reads it."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence

from fixserve import events
from fixserve.host.activation import current_settings
from fixserve_patches.features.checkpoints.plan import NEAR, choose_stops, system_stop
from fixserve_patches.features.checkpoints.store import CheckpointStore, Saved, default_budget
from fixserve_patches.features.checkpoints.tokens import length


def new_store(at_most: int | None = None) -> CheckpointStore:
    """A store with the configured budget. `at_most` caps only the default."""
    if (budget := current_settings().checkpoint_bytes) is None:
        budget = default_budget() if at_most is None else min(default_budget(), at_most)
    return CheckpointStore(budget)


class Recording:
    """The server reads up to each of `stops` in turn, and calls `take` there."""

    def __init__(
        self,
        store: CheckpointStore,
        model: Hashable,
        prompt: bytes,
        start: int,
        boundaries: Sequence[int],
        system_end: int | None,
    ) -> None:
        self._store = store
        self.start = start
        self.conversation = store.begin(model, prompt)
        stops = choose_stops(
            length(prompt),
            start,
            existing=self.conversation.checkpoints,
            boundaries=boundaries,
            system_end=system_end,
            diverged_at=store.longest_shared(model, prompt),
            limit=store.affordable(model),
        )
        self.stops = deque(stops)
        self._system_stop = system_stop(boundaries, system_end)

    def take(self, checkpoint: Saved, body: Callable[[], Saved]) -> None:
        position = self.stops.popleft()
        self._store.add(self.conversation, position, checkpoint)
        if self._system_stop and 0 <= position - self._system_stop <= NEAR:
            self._system_stop = 0
            self._store.keep_system_prompt(self.conversation, position, body())
        report_size(self._store)

    def finish(self, covered: int, body: Saved) -> None:
        self._store.finish(self.conversation, covered, body)
        report_size(self._store)


def report_size(store: CheckpointStore) -> None:
    events.set_checkpoint_bytes(held=store.nbytes, budget=store.budget)
