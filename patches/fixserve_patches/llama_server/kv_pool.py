"""Shares one KV cache between requests, oldest first, so that it never overflows.

A short request reserves all that it may need. A long or endless one holds only what it has
reached, and a margin. If that is a stream, it is paused when the pool runs out. Otherwise the
server would not stop it in time, so it runs with a cap on its tokens, unless it starts alone.
"""

from dataclasses import dataclass

SHORT_REPLY = 1024


@dataclass(eq=False)
class Claim:
    """`limit` is the most tokens that it can generate, and `floor` the room it is known to need."""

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

    @property
    def unseen(self) -> bool:
        """It grows with no event to show for it, and cannot be stopped."""
        return not (self.streams or self.whole) and self.cap is None

    def cells(self, more: float) -> float:
        """What it takes once it has generated `more`."""
        ahead = self.limit if self.whole else self.cap or max(self.floor, self.generated + more)
        return self.slots * (self.prompt + min(self.limit, ahead) + self.draft + 1)


class Pool:
    def __init__(self, size: int, slots: int) -> None:
        self.size = size
        self.slots = slots
        self.margin = min(max(size // (4 * slots), 16), 512)
        self.running: list[Claim] = []

    def can_never_overflow(self, *more: Claim) -> bool:
        return sum(claim.cells(claim.limit) for claim in (*self.running, *more)) <= self.size

    def _free(self, running: list[Claim]) -> float:
        # All slots decode in step, so an unseen request grows as much as the capped ones may.
        horizon = max((claim.cap or 0 for claim in running), default=0)
        horizon = max(self.margin, horizon * (2 if running and running[0].draft else 1))
        taken = (claim.cells(horizon if claim.unseen else self.margin) for claim in running)
        return self.size - sum(taken)

    def admit(self, claim: Claim) -> bool:
        """Let a request run, if it can. That may set its `cap` or make it `whole`."""
        if self.running and not self._fits(claim):
            return False
        self.running.append(claim)
        return True

    def _fits(self, claim: Claim) -> bool:
        free_slots = self.slots - sum(other.slots for other in self.running)
        if free_slots < claim.slots or claim.alone or any(other.alone for other in self.running):
            return False
        if claim.streams and not claim.whole:
            return self._free([*self.running, claim]) >= 0
        # As a cap it counts towards the horizon. Its own limit is a cap that it cannot outgrow.
        share = (self._free(self.running) - claim.prompt - claim.draft - 1) // (free_slots + 2)
        for cap in (claim.limit, *(() if claim.whole else (int(share),))):
            claim.cap = cap
            enough = cap == claim.limit or cap >= max(claim.floor, self.margin)
            if enough and self._free([*self.running, claim]) >= 0:
                return True
        claim.cap = None
        return False

    def advance(self, claim: Claim) -> Claim | None:
        """A stream has got a token. Returns the request that has to pause, if any."""
        claim.generated += 1
        streams = [other for other in self.running if other.streams]
        for other in self.running:
            other.generated += other.unseen / len(streams)
        if len(self.running) == 1 or self._free(self.running) >= 0:
            return None
        return max(streams, key=lambda other: other.number)
