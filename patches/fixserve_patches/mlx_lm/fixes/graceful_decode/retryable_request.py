"""One request, across every attempt at it."""

import copy
from typing import Any

from fixserve import ApiError
from fixserve.events import count_step
from fixserve_patches.features.mlx.adapter.core import Processor
from fixserve_patches.features.mlx.failure import Failure
from fixserve_patches.features.mlx.processors import steering
from fixserve_patches.features.mlx.replay import Replay
from fixserve_patches.mlx_lm.adapter import types
from fixserve_patches.mlx_lm.adapter.server import Job, has_left

ID = "mlx-lm.graceful-decode"
_KEEPALIVE_TOKENS = 32
Orders = tuple[bool, int | None, list[int]]


class RetryableRequest(Replay):
    """A request that can be run again. It stands in for the request's response queue."""

    def __init__(self, queued: types.QueuedRequest) -> None:
        super().__init__()
        self._queue, self._request, self._arguments = queued
        self._client_context: types.GenerationContext | None = None
        self._context: types.GenerationContext | None = None
        self._closed = False
        self.refused = False
        self.uid: int | None = None
        self.failure: Failure | None = None
        self.job: Job | None = None
        self.interruptions = 0
        self.alone = False
        self.cold = False
        self.in_lockstep = False
        self.prefill_step: int | None = None

    @property
    def finished(self) -> bool:
        return self._closed or (self._client_context is not None and has_left(self._client_context))

    def attempt(self) -> types.QueuedRequest:
        self._context = self.uid = self.failure = self.job = None
        self.produced = 0
        # The server edits the messages as it reads them.
        return self, copy.deepcopy(self._request), self._arguments

    def orders(self) -> Orders:
        """What another rank needs for the same attempt."""
        return self.cold, self.prefill_step, self.delivered

    def obey(self, orders: Orders) -> None:
        self.cold, self.prefill_step, self.delivered = orders
        self.in_lockstep = True

    def fail(self, error: Exception) -> None:
        self._closed = True
        self._queue.put(error)

    def put(self, item: Any, /) -> None:
        count_step()
        if isinstance(item, Exception):
            self._put_error(item)
        elif self._context is None:
            self._context = item
            if self._client_context is None:
                # A client must not stop one rank's single path by itself.
                self._client_context = copy.copy(item) if self.in_lockstep else item
                self._queue.put(self._client_context)
        elif item is None or isinstance(item, tuple):  # the end, or progress
            self._closed |= item is None
            self._queue.put(item)
        else:
            self._put_token(item)
        if self._context and (self.uid is not None or not self.in_lockstep) and self.finished:
            self._context.stop()

    def replay_processor(self) -> Processor | None:
        """A logits processor that leaves no choice but the delivered tokens, while they last."""
        return steering(self.delivered) if self.delivered else None

    def _put_error(self, error: Exception) -> None:
        if self._context is None:  # refused before generation began
            self.refused = True
            self.fail(error)
        else:  # the single path catches its own exceptions
            self.failure = Failure.of(error, ID)

    def _put_token(self, response: types.Response) -> None:
        if self.job is not None:
            self.job.check_response(response, self.uid)
        position = self.produced
        if position == 0 and (cached := vars(self._context).get("prompt_cache_count")) is not None:
            vars(self._client_context)["prompt_cache_count"] = cached
        try:
            if self.is_new(response.token):
                self._queue.put(response)
            elif position % _KEEPALIVE_TOKENS == 0:
                self._queue.put((position, len(self.delivered)))
        except ApiError as error:
            self.fail(error)
