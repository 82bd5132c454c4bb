"""Recovery with several ranks. The first decides, and sends its orders along with each request.

After any error they first make sure that it has struck them all, at the same point.
"""

import copy
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from fixserve_patches.mlx_lm.peers import PATIENCE_SECONDS, leave, peers_of
from fixserve_patches.mlx_lm.recovery.health import Health
from fixserve_patches.mlx_lm.recovery.scheduler import Scheduler
from fixserve_patches.mlx_lm.recovery.ticket import Ticket
from fixserve_patches.mlx_lm.upstream import empty_store, mx
from fixserve_patches.mlx_shared.failure import Failure

_TOKENS_BETWEEN_VOTES = 8
# Each rank looks for an unknown model by itself, perhaps on the network.
_PATIENCE_WITH_A_REFUSAL_SECONDS = 60.0
_PROBE = "probe"
_PASSWORD = "in step"


class _Rank(Scheduler):
    def __init__(self, responder: Any) -> None:
        super().__init__(responder)
        self._peers = peers_of(responder)

    def _meet(self, occasion: str, patience: float = PATIENCE_SECONDS) -> None:
        """Returns only if every rank is here, and MLX has no sum that waits for another."""
        if self._peers is None:
            return
        loaded = self.responder.model_provider.model is not None
        self._peers.gather(f"{occasion} with {'a' if loaded else 'no'} model", patience=patience)
        alarm = threading.Timer(PATIENCE_SECONDS, leave, [f"{occasion} left a sum unfinished"])
        alarm.start()
        try:
            heard = self.responder._share_object(_PASSWORD)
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
    health: _SharedHealth

    def __init__(self, responder: Any) -> None:
        super().__init__(responder)
        self.health = _SharedHealth(responder.model_provider)

    def next_request(self, receive: Callable[[], Any]) -> Any:
        def receive_alone() -> Any:
            self.responder._share_request = lambda request: request
            try:
                return receive()
            finally:
                del self.responder._share_request

        self._meet_if_refused()
        request = super().next_request(receive_alone)
        if self.health.due:
            self.health.due = False
            self.responder._share_request((None, _PROBE, None))
            self._probe()
        if request is not None:
            ticket, body, arguments = request
            ticket.in_lockstep, arguments = True, copy.copy(arguments)
            arguments.fixserve_orders = (ticket.orders(), self.stores_emptied)
            request = (ticket, body, arguments)
        return self.responder._share_request(request)

    def recover(self, failure: Failure) -> None:
        self._meet("a failure")
        super().recover(failure)


class Follower(_Rank):
    def next_request(self, receive: Callable[[], Any]) -> Any:
        self._meet_if_refused()
        if self.admitted is not None and self.admitted.failure:
            self.recover(self.admitted.failure)
        self.started, self.admitted, self._running = True, None, []
        while (request := receive()) is not None and request[1] == _PROBE:
            self._probe()
        if request is None:
            return None
        ticket = Ticket(*request)
        orders, stores_emptied = request[2].fixserve_orders
        ticket.obey(orders)
        if stores_emptied != self.stores_emptied:
            self.stores_emptied = stores_emptied
            empty_store(self.responder.prompt_cache)
        return self._admit(ticket)

    def recover(self, failure: Failure) -> None:
        self._meet("a failure")
        self.admitted = None
        mx.clear_cache()


def until_all_stop(steps: Any, responder: Any, ticket: Ticket) -> Iterator[Any]:
    """Only the first rank hears that a client has left, and has to tell the others."""
    with closing(steps):
        for count, step in zip(itertools.count(1), steps, strict=False):
            yield step
            if count % _TOKENS_BETWEEN_VOTES == 0:
                mx.synchronize()
                if responder._share_object(ticket.finished or None):
                    return
