"""Recovery with several ranks. The first decides, and sends its orders along with each request.

That keeps them in step as long as a failure strikes all of them, as a bad request's does.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from fixserve_patches.mlx_lm.recovery.scheduler import Scheduler
from fixserve_patches.mlx_lm.recovery.ticket import Ticket
from fixserve_patches.mlx_lm.upstream import empty_store, mx
from fixserve_patches.mlx_shared.failure import Failure

_TOKENS_BETWEEN_VOTES = 8


class Leader(Scheduler):
    def next_request(self, receive: Callable[[], Any]) -> Any:
        def receive_alone() -> Any:
            self.responder._share_request = lambda request: request
            try:
                return receive()
            finally:
                del self.responder._share_request

        if (request := super().next_request(receive_alone)) is not None:
            ticket, body, arguments = request
            ticket.in_lockstep, arguments = True, copy.copy(arguments)
            arguments.fixserve_orders = (ticket.orders(), self.stores_emptied)
            request = (ticket, body, arguments)
        return self.responder._share_request(request)


class Follower(Scheduler):
    def next_request(self, receive: Callable[[], Any]) -> Any:
        self.started, self.admitted, self._running = True, None, []
        if (request := receive()) is None:
            return None
        ticket = Ticket(*request)
        orders, stores_emptied = request[2].fixserve_orders
        ticket.obey(orders)
        if stores_emptied != self.stores_emptied:
            self.stores_emptied = stores_emptied
            empty_store(self.responder.prompt_cache)
        return self._admit(ticket)

    def recover(self, failure: Failure) -> None:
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
