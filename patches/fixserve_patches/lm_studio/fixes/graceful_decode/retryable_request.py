"""A request to a batched kit that can be made again, and goes on where it stopped.

The engine builds its samplers and grammars anew for each attempt. That is steered through the
tokens that the app already has, and its results are held back until they are new.
"""

from fixserve_patches.lm_studio.adapter.engine import QueuedRequest
from fixserve_patches.lm_studio.replay import ResultReplay
from fixserve_patches.mlx.adapter.core import Array, Sampler, mx


class InterruptedAttemptError(RuntimeError):
    """The batch of this attempt has failed."""


class RetryableRequest(ResultReplay):
    """A request of the app's, across every attempt at it."""

    def __init__(self) -> None:
        super().__init__()
        # Its present attempt, once that has been submitted.
        self.queued: QueuedRequest | None = None
        self.prompt: list[int] = []
        self.is_cancelled = False

    def steered(self, sampler: Sampler) -> Sampler:
        """Return a sampler that chooses the delivered tokens while they last."""
        if not self.delivered:
            return sampler
        wanted = iter(list(self.delivered))

        def steer(logprobs: Array) -> Array:
            sampled = sampler(logprobs)
            token = next(wanted, None)
            return sampled if token is None else mx.full(sampled.shape, token, sampled.dtype)

        return steer
