"""The checkpoints of one prompt, taken as a server reads it."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence

from fixserve import records
from fixserve.host.activation import current_settings
from fixserve_patches.shared.checkpoints.plan import NEAR, arrives_cold, choose_stops, system_stop
from fixserve_patches.shared.checkpoints.store import CheckpointStore, Saved, default_budget
from fixserve_patches.shared.checkpoints.tokens import length, stretch


def new_store(at_most: int | None = None) -> CheckpointStore:
    """Return a store with the configured budget. `at_most` caps only the default."""
    budget = current_settings().checkpoint_bytes
    if budget is None:
        budget = default_budget() if at_most is None else min(default_budget(), at_most)
    return CheckpointStore(budget)


class Recording:
    """One prompt's checkpoints. The server reads up to each of `stops`, and calls `take` there.

    `checkpoint_bytes` is the size of one at the prompt's end, where it is largest, or 0 if that
    cannot be told. A server that `pauses_before_last_token` anyway has a stop there for free.
    """

    def __init__(
        self,
        store: CheckpointStore,
        model: Hashable,
        prompt: bytes,
        start: int,
        boundaries: Sequence[int],
        system_end: int | None,
        checkpoint_bytes: int,
        *,
        pauses_before_last_token: bool = False,
    ) -> None:
        self._store = store
        self.start = start
        self.conversation = store.begin(model, prompt)
        diverged_at = store.longest_shared(model, prompt)
        self.is_cold = arrives_cold(boundaries, max(start, diverged_at))
        next_turn_at = None
        if self.is_cold and pauses_before_last_token and _history_keeps_its_end(prompt, boundaries):
            next_turn_at = length(prompt) - 1
        stops = choose_stops(
            length(prompt),
            start,
            existing=self.conversation.checkpoints,
            boundaries=boundaries,
            system_end=system_end,
            diverged_at=diverged_at,
            next_turn_at=next_turn_at,
            # The other half is for the rows, and for other conversations.
            limit=store.budget // (2 * checkpoint_bytes) if checkpoint_bytes else None,
        )
        self.stops = deque(stops)
        self._system_stop = system_stop(boundaries, system_end)

    def take(self, checkpoint: Saved, body: Callable[[], Saved | None]) -> None:
        """Keep the checkpoint of the next stop.

        At the system prompt's end, `body` is asked for the rows. Without room it gives None.
        """
        position = self.stops.popleft()
        self._store.add(self.conversation, position, checkpoint)
        if self._system_stop and 0 <= position - self._system_stop <= NEAR:
            self._system_stop = 0
            if rows := body():
                self._store.keep_system_prompt(self.conversation, position, rows)
        report_size(self._store)

    def finish(self, covered: int, body: Saved) -> None:
        """Keep the conversation, whose `body` holds its first `covered` tokens."""
        self._store.finish(self.conversation, covered, body)
        report_size(self._store)


def _history_keeps_its_end(prompt: bytes, boundaries: Sequence[int]) -> bool:
    """Return whether an earlier reply opens as the coming one does, so the next turn will too.

    A template that opens the reply's reasoning leaves that out of the history.
    """
    *earlier, last = boundaries
    opening = stretch(prompt, last, length(prompt) - 1)
    size = length(opening)
    return size > 0 and any(stretch(prompt, at, at + size) == opening for at in earlier)


def report_size(store: CheckpointStore) -> None:
    """Show in the status how much the store holds."""
    records.set_checkpoint_bytes(held=store.nbytes, budget=store.budget)
