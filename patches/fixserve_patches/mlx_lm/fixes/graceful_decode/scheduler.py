"""Decides which requests run again after a failure, and which one is to blame."""

import gc
import weakref
from collections import deque
from collections.abc import Callable

from fixserve import record
from fixserve_patches.features.mlx.adapter.core import mx
from fixserve_patches.features.mlx.failure import Failure
from fixserve_patches.mlx_lm.adapter import store, types
from fixserve_patches.mlx_lm.fixes.graceful_decode.health import Health
from fixserve_patches.mlx_lm.fixes.graceful_decode.retryable_request import RetryableRequest

_DEFAULT_PREFILL_STEP = 2048
_SMALLEST_PREFILL_STEP = 32
Receive = Callable[[], types.QueuedRequest | None]


class Scheduler:
    """The scheduler of one generation thread."""

    def __init__(self, server: types.ResponseGenerator) -> None:
        self.server = server
        self._running: list[RetryableRequest] = []
        self._waiting: deque[RetryableRequest] = deque()
        self._generator: Callable[[], types.BatchGenerator | None] = lambda: None
        self.started = False
        self.stores_emptied = 0
        self.health = Health(server.model_provider)
        # The server takes up one request at a time, so this is the one that it is setting up.
        self.admitted: RetryableRequest | None = None

    @property
    def _usual_step(self) -> int:
        flags = self.server.model_provider.cli_args
        return getattr(flags, "prefill_step_size", _DEFAULT_PREFILL_STEP)

    def next_request(self, receive: Receive) -> types.QueuedRequest | None:
        self.started = True
        if self.admitted is not None and (failure := self.admitted.failure):
            self.recover(failure)
        self.admitted = None
        self._running = [request for request in self._running if not request.finished]
        while self._waiting and self._waiting[0].finished:
            self._waiting.popleft()
        if not self._running:
            self.health.refresh()

        if any(request.alone for request in self._running):
            return None
        if self._waiting:
            if self._running and self._waiting[0].alone:
                return None
            return self._admit(self._waiting.popleft())
        # A client that keeps resending a bad request must not keep the others from finishing.
        if any(request.interruptions > 1 for request in self._running):
            return None
        return None if (queued := receive()) is None else self._admit(RetryableRequest(queued))

    def use_generator(self, generator: types.BatchGenerator) -> None:
        self._generator = weakref.ref(generator)
        self._set_prefill_step()

    def recover(self, failure: Failure) -> None:
        """Queue the interrupted requests again. Their batch is gone."""
        interrupted = [request for request in self._running if not request.finished]
        self._running, self.admitted = [], None
        if failure.out_of_memory or failure.corrupt:
            # A prompt's checkpoints are saved before its first token can show that they are bad.
            store.empty_store(self.server.prompt_cache)
            self.stores_emptied += 1
        gc.collect()
        mx.clear_cache()

        named = [one for one in interrupted if failure.corrupt and one.uid == failure.uid]
        suspects = named or interrupted
        for request in interrupted:  # leaves the newest, the likeliest cause, at the front
            request.interruptions += 1
            request.alone = request in suspects
            self._waiting.appendleft(request)
        if len(suspects) == 1:
            self._blame(suspects[0], failure)
        else:
            record(failure.fix_id, "retried", f"{len(suspects)} requests after a {failure.kind}")

    def _blame(self, request: RetryableRequest, failure: Failure) -> None:
        self._waiting.remove(request)
        step = request.prefill_step or self._usual_step
        shrink = failure.out_of_memory and not request.produced and step > _SMALLEST_PREFILL_STEP
        if shrink:
            request.prefill_step = max(step // 4, _SMALLEST_PREFILL_STEP)
        if shrink or not request.cold:
            record(failure.fix_id, "retried", f"one request from its start after a {failure.kind}")
            request.cold = True
            request.was_corrupt = failure.corrupt
            self._waiting.appendleft(request)
            return
        record(failure.fix_id, "refused", f"one request that fails alone with a {failure.kind}")
        self.health.probe()
        request.fail(failure.as_api_error())
        for neighbour in self._waiting:
            neighbour.alone = False

    def _admit(self, request: RetryableRequest) -> types.QueuedRequest:
        self.admitted = request
        self._running.append(request)
        self._set_prefill_step()
        return request.attempt()

    def _set_prefill_step(self) -> None:
        if (generator := self._generator()) is not None and self.admitted is not None:
            generator.prefill_step_size = self.admitted.prefill_step or self._usual_step
