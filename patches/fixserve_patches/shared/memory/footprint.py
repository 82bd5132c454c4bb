"""Works out what fits in memory beside a model's weights."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple, Protocol

# Metal is reported to read a prompt at the same speed in steps of 2048, 1024 and 512 tokens.
FULL_SPEED_STEP = 512
# Below this, Metal runs a mixture of experts with the kernels that it has for decoding.
SLOW_STEP = 128
SMALLEST_STEP = 32
# A KV cache grows by this many rows at a time.
GROWTH = 256
# A coding agent can do little with less.
_USEFUL_CONTEXT = 32768


class Costs(Protocol):
    """The bytes that one model takes. `checkpoint` is its state that cannot be trimmed."""

    weights: int
    checkpoint: int

    def state(self, tokens: int) -> int:
        """Return the bytes of a cache with rows for `tokens`."""

    def workspace(self, step: int, tokens: int) -> int:
        """Return what a pass over `step` tokens takes beside a cache of `tokens`."""


class Bounds(NamedTuple):
    """A server keeps within `budget`, and goes up to `limit` only for what it cannot do without."""

    budget: int
    limit: int

    def less(self, nbytes: int) -> "Bounds":
        """Return what is left of each bound once `nbytes` are taken."""
        return Bounds(max(self.budget - nbytes, 0), max(self.limit - nbytes, 0))


@dataclass(frozen=True)
class Footprint:
    """Works out what fits for one request that has the server to itself."""

    costs: Costs
    bounds: Bounds

    @property
    def room(self) -> Bounds:
        """The bytes that the weights leave."""
        return self.bounds.less(self.costs.weights)

    def least(self, tokens: int) -> int:
        """Return the bytes without which a request of this length cannot run."""
        return self.costs.state(tokens + GROWTH) + self.costs.workspace(SMALLEST_STEP, tokens)

    def longest_served(self, context: int) -> int:
        """Return the most tokens, up to `context`, that are not refused."""
        return bisect_right(range(1, context + 1), self.room.limit, key=self.least)

    def longest_cached(self, context: int, room: int, step: int) -> int:
        """Return the most tokens whose cache fits `room` twice, stored and in use, with a step."""

        def needed(tokens: int) -> int:
            return 2 * self.costs.state(tokens + GROWTH) + self.costs.workspace(step, tokens)

        return bisect_right(range(1, context + 1), room, key=needed)

    def context_to_advertise(self, context: int) -> int:
        """Return the context that clients should fill, for a model whose own is `context`."""
        within_budget = self.longest_cached(context, self.room.budget, SLOW_STEP)
        within_limit = self.longest_cached(context, self.room.limit, SLOW_STEP)
        advertised = max(within_budget, min(within_limit, _USEFUL_CONTEXT))
        return advertised or self.longest_served(context)
