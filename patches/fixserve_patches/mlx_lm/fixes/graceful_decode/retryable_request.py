"""One request to mlx-lm's server, across every attempt at it."""

import copy
from typing import Any, NamedTuple

from fixserve.progress import count_step
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.replay import QueuedReplay
from fixserve_patches.mlx_lm.adapter import types
from fixserve_patches.mlx_lm.adapter.server import Job, has_left
from fixserve_patches.shared.retry import Recovery

ID = "mlx-lm.graceful-decode"
_KEEPALIVE_TOKENS = 32


class Attempt(NamedTuple):
    """Holds what another rank needs to make the same attempt as the first."""

    recovery: Recovery
    delivered: list[int]


class RetryableRequest(QueuedReplay):
    """A request that can be run again. It stands in for the request's response queue."""

    def __init__(self, queued: types.QueuedRequest) -> None:
        queue, self._request, self._arguments = queued
        super().__init__(queue.put)
        self._client_context: types.GenerationContext | None = None
        self._context: types.GenerationContext | None = None
        self.job: Job | None = None
        # Its prompt as the store knows it, with stand-ins for any images.
        self.key: list[int] = []
        # Whether the server refused it before generation began.
        self.refused = False
        # Whether other ranks run it too.
        self.in_lockstep = False

    @property
    def finished(self) -> bool:
        """Return whether its reply has ended, or its client has left."""
        if self.is_closed:
            return True
        return self._client_context is not None and has_left(self._client_context)

    def attempt(self) -> types.QueuedRequest:
        """Start an attempt, and return it as the server's loop takes it."""
        self.start_attempt()
        self._context = None
        self.job = None
        # The server edits the messages as it reads them.
        return self, copy.deepcopy(self._request), self._arguments

    def follow(self, attempt: Attempt) -> None:
        """Make the next attempt as the first rank does."""
        self.recovery = attempt.recovery
        self.delivered = attempt.delivered
        self.in_lockstep = True

    def put(self, item: Any, /) -> None:
        """Take the next item of the attempt's reply from the server's loop."""
        count_step()
        if isinstance(item, Exception):
            self._put_error(item)
        elif self._context is None:
            self._put_context(item)
        elif item is None:
            self._put_end()
        elif isinstance(item, tuple):  # the progress of the prefill
            self.send(item)
        else:
            self._put_token(item)
        # On the single path, ranks stop together in `until_all_stop`.
        may_stop_alone = self.uid is not None or not self.in_lockstep
        if self._context and may_stop_alone and self.finished:
            self._context.stop()

    def _put_context(self, context: types.GenerationContext) -> None:
        self._context = context
        if self._client_context is None:
            # A client must not stop one rank's single path by itself.
            self._client_context = copy.copy(context) if self.in_lockstep else context
            self.send(self._client_context)

    def _put_end(self) -> None:
        self.is_closed = True
        self.send(None)
        if self.uid is None:
            # The single path stores its cache next, with a last step that may yet fail.
            mx.synchronize()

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
        if position == 0:
            self._update_cached_tokens()
        is_held_back = not self.deliver(response.token, response)
        if is_held_back and position % _KEEPALIVE_TOKENS == 0:
            self.send((position, len(self.delivered)))

    def _update_cached_tokens(self) -> None:
        """Tell the client's context how much of the prompt this attempt found in the cache."""
        cached = vars(self._context).get("prompt_cache_count")
        if cached is not None:
            vars(self._client_context)["prompt_cache_count"] = cached
