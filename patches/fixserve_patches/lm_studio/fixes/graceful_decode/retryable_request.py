"""A request of the app's that can be made again, and goes on where it stopped.

The engine builds its samplers and grammars anew for each attempt. That is steered through the
tokens that the app already has, and its results are held back until they are new.
"""

from itertools import count

from fixserve_patches.lm_studio.adapter.engine import QueuedRequest, Result
from fixserve_patches.mlx.adapter.core import Array, Sampler, mx
from fixserve_patches.mlx.recovery import Recovery

_arrivals = count()


class InterruptedAttemptError(RuntimeError):
    """The batch of this attempt has failed."""


class RetryableRequest:
    """`queued` is its attempt, once that has been submitted.

    One that is `alone` is suspected of a failure, and runs with no other.
    """

    def __init__(self) -> None:
        self.arrival = next(_arrivals)
        self.queued: QueuedRequest | None = None
        self.prompt: list[int] = []
        self.recovery = Recovery()
        self.alone = self.is_cancelled = False
        self.interruptions = 0
        self.delivered: list[int] = []
        self._produced = 0

    def start_attempt(self, sampler: Sampler) -> Sampler:
        """The sampler of the next attempt."""
        self._produced, wanted = 0, self.delivered[::-1]

        def steer(logprobs: Array) -> Array:
            sampled = sampler(logprobs)
            return mx.full(sampled.shape, wanted.pop(), sampled.dtype) if wanted else sampled

        return steer if wanted else sampler

    def is_new(self, result: Result) -> bool:
        self._produced += len(result.tokens)
        if result.tokens and self._produced <= len(self.delivered):
            return False
        self.delivered += (token.id for token in result.tokens)
        return True
