"""Recovery with several ranks. The first decides, and sends its orders along with each request.

After any error they first make sure that it has struck them all, at the same point.
"""

import copy
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.recovery import settle_device
from fixserve_patches.mlx_lm.adapter import peers, types
from fixserve_patches.mlx_lm.adapter.server import current_job
from fixserve_patches.mlx_lm.adapter.state import submission_of
from fixserve_patches.mlx_lm.fixes.graceful_decode.health import Health
from fixserve_patches.mlx_lm.fixes.graceful_decode.retryable_request import (
    Attempt,
    RetryableRequest,
)
from fixserve_patches.mlx_lm.fixes.graceful_decode.scheduler import Eviction, Receive, Scheduler

_TOKENS_BETWEEN_VOTES = 8
# Each rank looks for an unknown model by itself, perhaps on the network.
_PATIENCE_WITH_A_REFUSAL_SECONDS = 60.0
_PROBE = "probe"
_PASSWORD = "in step"


@dataclass
class _Orders:
    """Holds what the first rank sends to the others with a request."""

    attempt: Attempt
    # The evictions that it has made since the last request.
    evictions: list[Eviction]


class _Rank(Scheduler):
    """The scheduler of one of several ranks."""

    def __init__(self, server: types.ResponseGenerator) -> None:
        super().__init__(server)
        self._peers = peers.peers_of(server)

    def may_repeat(self, step: str, is_undone: bool) -> bool:
        if self._peers is None:
            return False
        self._meet(step)
        return all(self._peers.gather("a step that was undone", is_undone))

    def make_room(self, *, keep_own: bool) -> None:
        """Keep only the latest request's cache, as the other ranks know of no earlier one."""
        job = current_job()
        self._evict([job.prompt] if job and keep_own else [])

    def _meet(self, occasion: str, patience: float = peers.PATIENCE_SECONDS) -> None:
        """Return only if every rank is here, and no all-reduce of MLX waits for another."""
        if self._peers is None:
            return
        loaded = self.server.model_provider.model is not None
        self._peers.gather(f"{occasion} with {'a' if loaded else 'no'} model", patience=patience)
        why = f"it did not finish an all-reduce after {occasion}"
        alarm = threading.Timer(peers.PATIENCE_SECONDS, peers.leave, [why])
        alarm.start()
        try:
            heard = peers.broadcast(self.server, _PASSWORD)
        except Exception:
            heard = None
        self._peers.gather("a sound connection" if heard == _PASSWORD else "a garbled connection")
        alarm.cancel()

    def _meet_if_refused(self) -> None:
        if self.admitted is not None and self.admitted.refused:
            self._meet("a refusal", _PATIENCE_WITH_A_REFUSAL_SECONDS)

    def _probe(self) -> None:
        Health.probe(self.health)
        if self.health.problem:
            self._meet("a failed test of the model")


class _SharedHealth(Health):
    """No rank can run the model by itself, so a probe waits until the first can order it."""

    due = False

    def probe(self) -> None:
        self.due = True


class Leader(_Rank):
    """The scheduler of the first rank, which alone hears the clients."""

    health: _SharedHealth

    def __init__(self, server: types.ResponseGenerator) -> None:
        super().__init__(server)
        self.health = _SharedHealth(server.model_provider)
        self._unsent_evictions: list[Eviction] = []

    def next_request(self, receive: Receive) -> types.QueuedRequest | None:
        self._meet_if_refused()
        queued = super().next_request(lambda: peers.without_broadcast(self.server, receive))
        if self.health.due:
            self.health.due = False
            peers.broadcast_request(self.server, (None, _PROBE, None))
            self._probe()
        request = self.admitted
        if queued is not None and request is not None:
            request.in_lockstep = True
            _, completion, arguments = queued
            attempt = Attempt(request.recovery, request.delivered)
            submission_of(arguments).rank_orders = _Orders(attempt, self._unsent_evictions)
            self._unsent_evictions = []
            queued = (request, completion, copy.copy(arguments))
        return peers.broadcast_request(self.server, queued)

    def recover(self, failure: Failure) -> None:
        self._meet("a failure")
        super().recover(failure)

    def _evict_after_a_failure(self, kept: Eviction) -> None:
        self._unsent_evictions.append(kept)
        self._evict(kept)


class Follower(_Rank):
    """The scheduler of any other rank, which does as the first one says."""

    def next_request(self, receive: Receive) -> types.QueuedRequest | None:
        self._meet_if_refused()
        if self.admitted is not None and self.admitted.failure:
            self.recover(self.admitted.failure)
        self.started = True
        self.admitted = None
        self._queue.running.clear()
        queued = receive()
        while queued is not None and isinstance(queued[1], str):  # _PROBE
            self._probe()
            queued = receive()
        if queued is None:
            return None
        request = RetryableRequest(queued)
        orders: _Orders = submission_of(queued[2]).rank_orders
        request.follow(orders.attempt)
        for kept in orders.evictions:
            self._evict(kept)
        self._queue.start(request)
        return self._admit(request)

    def recover(self, failure: Failure) -> None:
        self._meet("a failure")
        self.admitted = None
        settle_device()


def until_all_stop(
    steps: Generator[object, None, None], server: types.ResponseGenerator, request: RetryableRequest
) -> Iterator[object]:
    """Yield the steps until the first rank, which alone hears the client, says that it left."""
    with closing(steps):
        for count, step in enumerate(steps, start=1):
            yield step
            if count % _TOKENS_BETWEEN_VOTES == 0:
                mx.synchronize()
                if peers.broadcast(server, request.finished or None):
                    return
