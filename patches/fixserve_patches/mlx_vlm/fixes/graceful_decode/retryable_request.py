"""One request to the batching server, across every attempt at it."""

import copy
import itertools
from dataclasses import replace
from typing import Any

from fixserve.progress import count_step
from fixserve_patches.mlx.adapter.core import as_list
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.replay import QueuedReplay
from fixserve_patches.mlx_vlm.state import generation_state

ID = "mlx-vlm.graceful-decode"

# The server's uids count up from 0 and change with each attempt. Clients cancel by these.
_numbers = itertools.count(-1, -1)


class RetryableRequest(QueuedReplay):
    """A request that can be run again. It stands in for the request's response queue."""

    def __init__(self, request: Any) -> None:
        super().__init__(request.rqueue.put)
        self._request = request
        self._announced = False
        self.number = next(_numbers)

    @property
    def prompt(self) -> list[int]:
        """The tokens of its prompt."""
        return as_list(self._request.raw_inputs["input_ids"].reshape(-1))

    def attempt(self) -> Any:
        """Start an attempt on a copy, since processors and the thinking budget keep state."""
        self.start_attempt()
        args = copy.copy(self._request.args)
        generation_state(args).delivered = self.delivered
        if processors := args.logits_processors:
            args.logits_processors = [p.clone() if hasattr(p, "clone") else p for p in processors]
        budget = copy.copy(self._request.thinking_budget_criteria)
        return replace(self._request, rqueue=self, args=args, thinking_budget_criteria=budget)

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self.close()

    def close(self) -> None:
        """End the reply."""
        self.is_closed = True
        self.send(None)

    def put(self, item: Any) -> None:
        """Take the next item of the attempt's reply from the server's loop."""
        count_step()
        if self.is_closed or self.failure:
            return
        if isinstance(item, Exception):
            self.failure = Failure.of(item, ID)
        elif item is None:
            self.close()
        elif hasattr(item, "uid"):
            self.uid = item.uid
            if not self._announced:
                self._announced = True
                self.send(replace(item, uid=self.number))
        elif getattr(item, "token_count", 1) == 0:  # progress, or the last of the text
            if item.finish_reason or not self.delivered:
                self.send(item)
        else:
            self.deliver(item.token, item)
