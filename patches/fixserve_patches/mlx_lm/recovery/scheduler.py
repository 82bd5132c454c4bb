"""Decides which requests run again after a failure, and which one is to blame."""

import gc
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from fixserve import record
from fixserve_patches.mlx_lm.recovery.health import Health
from fixserve_patches.mlx_lm.recovery.ticket import Ticket
from fixserve_patches.mlx_lm.upstream import empty_store, mx
from fixserve_patches.mlx_shared.failure import Failure

_DEFAULT_PREFILL_STEP = 2048
_SMALLEST_PREFILL_STEP = 32


class Scheduler:
    """Belongs to one generation thread."""

    def __init__(self, responder: Any) -> None:
        self.responder = responder
        self._running: list[Ticket] = []
        self._waiting: deque[Ticket] = deque()
        self._generator: Callable[[], Any] = lambda: None
        self.started = False
        self.stores_emptied = 0
        self.health = Health(responder.model_provider)
        # The server takes up one request at a time, so this is the one that it is setting up.
        self.admitted: Ticket | None = None

    @property
    def _usual_step(self) -> int:
        return getattr(self.responder.cli_args, "prefill_step_size", _DEFAULT_PREFILL_STEP)

    def next_request(self, receive: Callable[[], Any]) -> Any:
        self.started = True
        if self.admitted is not None and (failure := self.admitted.failure):
            self.recover(failure)
        self.admitted = None
        self._running = [ticket for ticket in self._running if not ticket.finished]
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        if not self._running:
            self.health.refresh()

        if any(ticket.alone for ticket in self._running):
            return None
        if self._waiting:
            if self._running and self._waiting[0].alone:
                return None
            return self._admit(self._waiting.popleft())
        # A client that keeps resending a bad request must not keep the others from finishing.
        if any(ticket.interruptions > 1 for ticket in self._running):
            return None
        request = receive()
        return None if request is None else self._admit(Ticket(*request))

    def use_generator(self, generator: Any) -> None:
        self._generator = weakref.ref(generator)
        self._set_prefill_step()

    def recover(self, failure: Failure) -> None:
        """Queue the interrupted requests again. Their batch is gone."""
        interrupted = [ticket for ticket in self._running if not ticket.finished]
        self._running, self.admitted = [], None
        if failure.out_of_memory or failure.corrupt:
            # A prompt's checkpoints are saved before its first token can show that they are bad.
            empty_store(self.responder.prompt_cache)
            self.stores_emptied += 1
        gc.collect()
        mx.clear_cache()

        named = [ticket for ticket in interrupted if failure.corrupt and ticket.uid == failure.uid]
        suspects = named or interrupted
        for ticket in interrupted:  # leaves the newest, the likeliest cause, at the front
            ticket.interruptions += 1
            ticket.alone = ticket in suspects
            self._waiting.appendleft(ticket)
        if len(suspects) == 1:
            self._blame(suspects[0], failure)
        else:
            record(failure.fix_id, "retried", f"{len(suspects)} requests after a {failure.kind}")

    def _blame(self, ticket: Ticket, failure: Failure) -> None:
        self._waiting.remove(ticket)
        step = ticket.prefill_step or self._usual_step
        shrink = failure.out_of_memory and not ticket.produced and step > _SMALLEST_PREFILL_STEP
        if shrink:
            ticket.prefill_step = max(step // 4, _SMALLEST_PREFILL_STEP)
        if shrink or not ticket.cold:
            record(failure.fix_id, "retried", f"one request from its start after a {failure.kind}")
            ticket.cold = True
            self._waiting.appendleft(ticket)
            return
        record(failure.fix_id, "refused", f"one request that fails alone with a {failure.kind}")
        self.health.probe()
        ticket.fail(failure.as_api_error())
        for neighbour in self._waiting:
            neighbour.alone = False

    def _admit(self, ticket: Ticket) -> Any:
        self.admitted = ticket
        self._running.append(ticket)
        self._set_prefill_step()
        return ticket.attempt()

    def _set_prefill_step(self) -> None:
        if (generator := self._generator()) is not None and self.admitted is not None:
            generator.prefill_step_size = self.admitted.prefill_step or self._usual_step
