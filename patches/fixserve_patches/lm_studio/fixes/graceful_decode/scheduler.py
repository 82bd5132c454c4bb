"""Stands before a kit's own queue, and lets requests into it as the retry queue allows."""

from functools import partial
from queue import Queue
from threading import Condition
from typing import Any
from weakref import WeakValueDictionary

from fixserve import Scoped
from fixserve_patches.lm_studio.adapter import engine
from fixserve_patches.lm_studio.fixes.graceful_decode.retryable_request import (
    InterruptedAttemptError,
    RetryableRequest,
)
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.prefill import PrefillOwner
from fixserve_patches.mlx.recovery import judge
from fixserve_patches.shared.retry import RetryQueue, Verdict

# How long the others wait for an interrupted request to come again. Its reader may be busy.
_RESUBMIT_SECONDS = 0.25

# In the app's thread, this is the request whose attempt is being submitted.
submitted = Scoped[RetryableRequest]()


class Scheduler(PrefillOwner):
    """The scheduler of a batched kit.

    It moves on when the generation thread ends a reply, so a slow reader holds up nobody.
    """

    def __init__(self, kit: engine.BatchedKit) -> None:
        self._kit = kit
        self._kit_queue = engine.queue_of(kit)
        self._changed = Condition()
        self._queue = RetryQueue[RetryableRequest]()
        self._by_id: WeakValueDictionary[object, RetryableRequest] = WeakValueDictionary()
        self._is_paused = False
        # The engine's own generator lets go of its model as it fails.
        self.model: object = None
        vars(self._kit_queue)["put"] = self._receive

    @property
    def runs_cold(self) -> bool:
        """Return whether a running request must take nothing from a cache."""
        with self._changed:
            return any(request.recovery.cold for request in self._queue.running)

    def largest_step(self) -> int | None:
        with self._changed:
            return self._queue.largest_step

    def make_room(self, *, keep_own: bool) -> None:
        with self._changed:
            kept = [request.prompt for request in self._queue.running] if keep_own else []
        engine.make_room_in_batched(self._kit, kept)

    def interrupt(self, failure: Failure) -> Verdict[RetryableRequest]:
        """End the attempts of a batch that has failed. Nothing runs until `resume`."""
        with self._changed:
            self._is_paused = True
            while not self._kit_queue.empty():
                self._kit_queue.get()
            usual_step = engine.prefill_step_of(self._kit)
            verdict = judge(self._queue, self._queue.running, failure, usual_step)
            if verdict.refused is not None:
                self._end(verdict.refused, failure.as_api_error())
            for request in verdict.retried:  # each is added again when its reader resubmits it
                self._end(request, InterruptedAttemptError(f"{failure.cause} in this batch"))
            self._changed.wait_for(
                lambda: all(request.queued for request in verdict.retried), _RESUBMIT_SECONDS
            )
            return verdict

    def resume(self) -> None:
        """Let requests run again."""
        with self._changed:
            self._is_paused = False
            self._admit()

    def close(self, error: Exception) -> None:
        """End all requests with an error, and give the kit its own queue back."""
        with self._changed:
            for request in self._queue.running + self._queue.waiting:
                self._end(request, error)
            self.model = None
            del vars(self._kit_queue)["put"]

    def _receive(self, item: Any) -> None:
        """Take an item in place of the kit's queue."""
        with self._changed:
            if isinstance(item, engine.types.CancelGenerationRequest):
                self._cancel(item)
            elif hasattr(item, "rqueue"):
                self._submit(submitted.get() or RetryableRequest(), item)
            elif not self._is_for_an_ended_attempt(item):
                Queue.put(self._kit_queue, item)

    def _is_for_an_ended_attempt(self, item: Any) -> bool:
        """Return whether this is a cache that has been restored for an attempt that is over."""
        if not hasattr(item, "request"):
            return False
        return not any(item.request is request.queued for request in self._queue.running)

    def _submit(self, request: RetryableRequest, queued: engine.QueuedRequest) -> None:
        self._by_id[queued.request_id] = request
        request.queued = queued
        request.prompt = queued.prompt_tokens
        self._changed.notify_all()
        if request.is_cancelled:
            self._end(request, engine.types.RequestCancelled())
            return
        vars(queued.rqueue)["put"] = partial(self._respond, request, queued)
        self._queue.add(request)
        self._admit()

    def _cancel(self, cancellation: Any) -> None:
        request = self._by_id.get(cancellation.request_id)
        if request is not None:
            request.is_cancelled = True
        if request is not None and request in self._queue.waiting:
            self._end(request, engine.types.RequestCancelled())
            self._admit()
        else:
            Queue.put(self._kit_queue, cancellation)

    def _respond(
        self, request: RetryableRequest, queued: engine.QueuedRequest, item: object
    ) -> None:
        """Pass an item of a reply on, and admit the next requests if it is the last."""
        Queue.put(queued.rqueue, item)
        if item is None or isinstance(item, Exception):
            with self._changed:
                vars(queued.rqueue).pop("put", None)
                if request.queued is queued:
                    self._queue.remove(request)
                self._admit()

    def _end(self, request: RetryableRequest, error: Exception) -> None:
        """Take a request out of the queue, and end its attempt with an error."""
        self._queue.remove(request)
        queued = request.queued
        if queued is not None:
            request.queued = None
            vars(queued.rqueue).pop("put", None)
            queued.rqueue.put(error)

    def _admit(self) -> None:
        if self._is_paused:
            return
        while request := self._queue.start_next():
            Queue.put(self._kit_queue, request.queued)
