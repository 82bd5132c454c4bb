"""One request, across every attempt at it."""

import copy
from typing import Any

from fixserve.progress import count_step
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.recovery import Recovery
from fixserve_patches.mlx.replay import Replay
from fixserve_patches.mlx_lm.adapter import types
from fixserve_patches.mlx_lm.adapter.server import Job, has_left

ID = "mlx-lm.graceful-decode"
_KEEPALIVE_TOKENS = 32
Orders = tuple[Recovery, list[int]]


class RetryableRequest(Replay):
    """A request that can be run again. It stands in for the request's response queue."""

    def __init__(self, queued: types.QueuedRequest) -> None:
        queue, self._request, self._arguments = queued
        super().__init__(queue.put)
        self._client_context: types.GenerationContext | None = None
        self._context: types.GenerationContext | None = None
        self.job: Job | None = None
        # Its prompt as the store knows it, with stand-ins for any images.
        self.key: list[int] = []
        self.interruptions = 0
        self.refused = self.in_lockstep = False

    @property
    def finished(self) -> bool:
        return self.is_closed or (
            self._client_context is not None and has_left(self._client_context)
        )

    def attempt(self) -> types.QueuedRequest:
        self.start_attempt()
        self._context = self.job = None
        # The server edits the messages as it reads them.
        return self, copy.deepcopy(self._request), self._arguments

    def orders(self) -> Orders:
        """What another rank needs for the same attempt."""
        return self.recovery, self.delivered

    def obey(self, orders: Orders) -> None:
        self.recovery, self.delivered = orders
        self.in_lockstep = True

    def put(self, item: Any, /) -> None:
        count_step()
        if isinstance(item, Exception):
            self._put_error(item)
        elif self._context is None:
            self._context = item
            if self._client_context is None:
                # A client must not stop one rank's single path by itself.
                self._client_context = copy.copy(item) if self.in_lockstep else item
                self.send(self._client_context)
        elif item is None or isinstance(item, tuple):  # the end, or progress
            self.is_closed |= item is None
            self.send(item)
            if item is None and self.uid is None:
                # The single path stores its cache next, with a last step that may yet fail.
                mx.synchronize()
        else:
            self._put_token(item)
        if self._context and (self.uid is not None or not self.in_lockstep) and self.finished:
            self._context.stop()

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
        if not self.deliver(response.token, response) and position % _KEEPALIVE_TOKENS == 0:
            self.send((position, len(self.delivered)))
