"""Shares one KV cache between requests, oldest first.

A short request reserves all that it may need. A long or endless one holds only what it has
reached, and a margin. If that is a stream, it is paused when the pool runs out. The server would
not stop any other in time. That runs on the hope that it fits, as it would on the bare server, or
else with a cap on its tokens, unless it starts alone.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

SHORT_REPLY = 1024


@dataclass(eq=False)
class Claim:
    """A request's claim on the pool. It may generate `limit` tokens, and needs `floor` for sure.

    `prompt` and `generated` are for each of its `slots`. A `whole` claim reserves all of its limit.
    A `hopeful` one may risk an overflow, since that only costs a second attempt.
    """

    number: int
    prompt: int
    limit: int
    streams: bool
    draft: int = 0
    slots: int = 1
    whole: bool = False
    alone: bool = False
    floor: int = 0
    generated: float = 0
    cap: int | None = None
    hopeful: bool = False
    can_pause: bool = True

    @property
    def unseen(self) -> bool:
        """Return whether it grows with no event to show for it, and cannot be stopped."""
        return not (self.streams or self.whole) and self.cap is None

    @property
    def cut_at(self) -> int | None:
        """Return its share of the pool, if that is less than it asks for."""
        return self.cap if self.cap is not None and self.cap < self.limit else None

    def cells(self, more: float) -> float:
        """Return the cells of the KV cache that it takes once it has generated `more` tokens."""
        if self.whole:
            ahead: float = self.limit
        else:
            ahead = self.cap or max(self.floor, self.generated + more)
        return self.slots * (self.prompt + min(self.limit, ahead) + self.draft + 1)


class Pool:
    """A KV cache of `size` cells that so many `slots` share, and the claims that run in it."""

    def __init__(self, size: int, slots: int) -> None:
        self.size = size
        self.slots = slots
        self.margin = min(max(size // (4 * slots), 16), 512)
        self.running: list[Claim] = []

    def can_never_overflow(self, *more: Claim) -> bool:
        """Return whether the running claims and these fit, even if all reach their limits."""
        return sum(claim.cells(claim.limit) for claim in (*self.running, *more)) <= self.size

    def _free(self, running: list[Claim]) -> float:
        """Return the cells that these claims leave, with room for their next tokens."""
        # All slots decode in step, so an unseen request grows as much as the capped ones may.
        horizon = max((claim.cap or 0 for claim in running), default=0)
        if running and running[0].draft:
            horizon *= 2
        horizon = max(self.margin, horizon)
        taken = (claim.cells(horizon if claim.unseen else self.margin) for claim in running)
        return self.size - sum(taken)

    def admit(self, claim: Claim) -> bool:
        """Let a request run, if it can. That may set its `cap` or make it `whole`."""
        claim.cap = None
        if not self._fits(claim, self.running):
            return False
        self.running.append(claim)
        return True

    def admit_in_turn(self, waiting: Iterable[Claim]) -> Iterator[tuple[Claim, bool]]:
        """Yield each request that had a chance, oldest first, and whether it was let in.

        A new request may go ahead of a waiting one, but only while older ones still block that one.
        """
        for claim in waiting:
            if self._free_slots(self.running) < 1:
                return
            is_in = self.admit(claim)
            yield claim, is_in
            older = [other for other in self.running if other.number < claim.number]
            if not is_in and self._fits(claim, older):
                return

    def _free_slots(self, running: list[Claim]) -> int:
        is_taken = any(other.alone for other in running)
        return 0 if is_taken else self.slots - sum(other.slots for other in running)

    def _fits(self, claim: Claim, running: list[Claim]) -> bool:
        """Return whether a claim fits beside these. That may set its `cap`."""
        if not running:
            return True
        # The server itself queues the prompts that find no slot.
        free_slots = self._free_slots(running)
        if free_slots < 1 or claim.alone:
            return False
        if (claim.streams or claim.hopeful) and not claim.whole:
            return self._free([*running, claim]) >= 0
        # As a cap it counts towards the horizon. Its own limit is a cap that it cannot outgrow.
        room = self._free(running) / claim.slots - claim.prompt - claim.draft - 1
        share = room // (free_slots + 2)
        caps = [claim.limit] if claim.whole else [claim.limit, int(share)]
        for cap in caps:
            claim.cap = cap
            enough = cap == claim.limit or cap >= max(claim.floor, self.margin)
            if enough and self._free([*running, claim]) >= 0:
                return True
        claim.cap = None
        return False

    def advance(self, claim: Claim) -> Claim | None:
        """Count a token of a stream, and return the request that has to pause, if any."""
        claim.generated += 1 / claim.slots
        if len(self.running) == 1:
            return None
        streams = [other for other in self.running if other.streams]
        streaming_slots = max(sum(stream.slots for stream in streams), 1)
        for other in self.running:
            if other.unseen:
                other.generated += 1 / streaming_slots
        if self._free(self.running) >= 0:
            return None
        # A stream of several choices can only start over, so it is the last to pause.
        pausing = (other for other in streams if other.can_pause)
        return max(pausing, key=lambda other: (other.slots == 1, other.number), default=None)
