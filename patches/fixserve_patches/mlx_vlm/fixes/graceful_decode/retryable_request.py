"""One request to the batching server, across every attempt at it."""

import copy
import itertools
from dataclasses import replace
from typing import Any

from fixserve import ApiError
from fixserve.events import count_step
from fixserve_patches.features.mlx.failure import Failure
from fixserve_patches.features.mlx.replay import Replay

ID = "mlx-vlm.graceful-decode"

# The server's uids count up from 0 and change with each attempt. Clients cancel by these.
_numbers = itertools.count(-1, -1)


class RetryableRequest(Replay):
    """A request that can be run again. It stands in for the request's response queue."""

    def __init__(self, request: Any) -> None:
        super().__init__()
        self._request = request
        self._announced = False
        self.number = next(_numbers)
        self.uid: int | None = None
        self.failure: Failure | None = None
        self.finished = False
        self.alone = False
        self.attempts = 0

    def attempt(self) -> Any:
        """A copy, since processors and the thinking budget keep state."""
        self.uid = self.failure = None
        self.produced = 0
        self.attempts += 1
        args = copy.copy(self._request.args)
        args.fixserve_delivered = self.delivered
        if args.logits_processors:
            args.logits_processors = [
                p.clone() if hasattr(p, "clone") else p for p in args.logits_processors
            ]
        budget = copy.copy(self._request.thinking_budget_criteria)
        return replace(self._request, rqueue=self, args=args, thinking_budget_criteria=budget)

    def fail(self, error: Exception | None) -> None:
        self.finished = True
        for item in (error, None) if error else (None,):
            self._request.rqueue.put(item)

    def put(self, item: Any) -> None:
        count_step()
        if self.finished or self.failure:
            return
        if isinstance(item, Exception):
            self.failure = Failure.of(item, ID)
        elif item is None:
            self.fail(None)
        elif hasattr(item, "uid"):
            self.uid = item.uid
            if not self._announced:
                self._announced = True
                self._request.rqueue.put(replace(item, uid=self.number))
        elif getattr(item, "token_count", 1) == 0:  # progress, or the last of the text
            if item.finish_reason or not self.delivered:
                self._request.rqueue.put(item)
        else:
            self._put_token(item)

    def _put_token(self, item: Any) -> None:
        try:
            if self.is_new(item.token):
                self._request.rqueue.put(item)
        except ApiError as error:
            self.fail(error)
