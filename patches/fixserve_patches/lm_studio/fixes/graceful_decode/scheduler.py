"""Stands before a kit's queue: decides which requests run again after a failure, and how."""

from collections.abc import Callable
from functools import partial
from queue import Queue
from threading import Condition
from typing import Any
from weakref import WeakValueDictionary

from fixserve import Scoped, record
from fixserve_patches.lm_studio.adapter import engine
from fixserve_patches.lm_studio.fixes.graceful_decode.retryable_request import (
    InterruptedAttemptError,
    RetryableRequest,
)
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.prefill import PrefillOwner

# How long the others wait for an interrupted request to come again. Its reader may be busy.
_RESUBMIT_SECONDS = 0.25
_DEFAULT_PREFILL_STEP = 2048

submitted = Scoped[RetryableRequest]()


class Scheduler(PrefillOwner):
    """It moves on when the generation thread ends a reply, so a slow reader holds up nobody."""

    def __init__(self, kit: engine.BatchedKit) -> None:
        self._kit = kit
        self._queue = queue = engine.queue_of(kit)
        self._put: Callable[[object], None] = partial(Queue.put, queue)
        self._changed = Condition()
        self._running: list[RetryableRequest] = []
        self._waiting: list[RetryableRequest] = []
        self._by_id: WeakValueDictionary[object, RetryableRequest] = WeakValueDictionary()
        self._is_paused = False
        # The engine's own generator lets go of its model as it fails.
        self.model: object = None
        vars(queue)["put"] = self._receive

    @property
    def runs_cold(self) -> bool:
        with self._changed:
            return any(each.recovery.cold for each in self._running)

    def largest_step(self) -> int | None:
        with self._changed:
            return min(filter(None, (each.recovery.step for each in self._running)), default=None)

    def make_room(self, *, keep_own: bool) -> None:
        with self._changed:
            kept = [each.prompt for each in self._running if keep_own]
        engine.make_room_in_batched(self._kit, kept)

    def interrupt(self, failure: Failure) -> list[RetryableRequest]:
        """Ends the attempts of a batch that has failed. Nothing runs until `resume`."""
        with self._changed:
            self._is_paused = True
            interrupted, self._running = self._running, []
            while not self._queue.empty():
                self._queue.get()
            if len(interrupted) == 1 and not _may_run_again(interrupted[0], failure):
                record(failure.fix_id, "refused", f"one request that fails with a {failure.cause}")
                self._end(interrupted[0], failure.as_api_error())
                for neighbour in self._by_id.values():
                    neighbour.alone = False
                return interrupted
            count = len(interrupted)
            record(failure.fix_id, "retried", f"{count} requests after a {failure.cause}")
            for request in interrupted:
                request.interruptions += 1
                request.alone = True
                self._end(request, InterruptedAttemptError(f"{failure.cause} in this batch"))
            self._changed.wait_for(lambda: all(r.queued for r in interrupted), _RESUBMIT_SECONDS)
            return interrupted

    def resume(self) -> None:
        with self._changed:
            self._is_paused = False
            self._admit()

    def close(self, error: Exception) -> None:
        with self._changed:
            ended, self._running, self._waiting = [*self._running, *self._waiting], [], []
            for request in ended:
                self._end(request, error)
            self.model = None
            del vars(self._queue)["put"]

    def _receive(self, item: Any) -> None:
        with self._changed:
            if isinstance(item, engine.types.CancelGenerationRequest):
                self._cancel(item)
            elif hasattr(item, "rqueue"):
                self._submit(submitted.get() or RetryableRequest(), item)
            elif not hasattr(item, "request") or any(
                item.request is request.queued for request in self._running
            ):  # an attempt that has ended may still get its cache restored
                self._put(item)

    def _submit(self, request: RetryableRequest, queued: engine.QueuedRequest) -> None:
        request.queued, self._by_id[queued.request_id] = queued, request
        request.prompt = queued.prompt_tokens
        self._changed.notify_all()
        if request.is_cancelled:
            self._end(request, engine.types.RequestCancelled())
            return
        vars(queued.rqueue)["put"] = partial(self._respond, request, queued)
        self._waiting.append(request)
        # The newest suspect is the likeliest cause.
        self._waiting.sort(key=lambda each: -each.arrival if each.alone else each.arrival)
        self._admit()

    def _cancel(self, cancel: Any) -> None:
        if request := self._by_id.get(cancel.request_id):
            request.is_cancelled = True
        if request in self._waiting:
            self._waiting.remove(request)
            self._end(request, engine.types.RequestCancelled())
            self._admit()
        else:
            self._put(cancel)

    def _respond(
        self, request: RetryableRequest, queued: engine.QueuedRequest, item: object
    ) -> None:
        Queue.put(queued.rqueue, item)
        if item is None or isinstance(item, Exception):
            with self._changed:
                vars(queued.rqueue).pop("put", None)
                if request in self._running:
                    self._running.remove(request)
                self._admit()

    def _end(self, request: RetryableRequest, error: Exception) -> None:
        if (queued := request.queued) is not None:
            request.queued = None
            vars(queued.rqueue).pop("put", None)
            queued.rqueue.put(error)

    def _admit(self) -> None:
        while self._waiting and not self._is_paused:
            first = self._waiting[0]
            if self._running and (first.alone or any(each.alone for each in self._running)):
                return
            # An app that keeps sending a bad request must not keep the others from finishing.
            if not first.interruptions and any(each.interruptions > 1 for each in self._running):
                return
            self._running.append(self._waiting.pop(0))
            self._put(first.queued)


def _may_run_again(request: RetryableRequest, failure: Failure) -> bool:
    return failure.allows_retry(request.recovery, _DEFAULT_PREFILL_STEP, len(request.delivered))
