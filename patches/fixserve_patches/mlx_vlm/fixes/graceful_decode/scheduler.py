"""Decides which requests run again after a failure, and which one is to blame."""

from collections import deque
from typing import Any

from fixserve import record
from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.prefill import PrefillOwner, settle_device
from fixserve_patches.mlx.recovery import Kind
from fixserve_patches.mlx_vlm.adapter import eviction, upstream
from fixserve_patches.mlx_vlm.adapter.types import ResponseGenerator
from fixserve_patches.mlx_vlm.fixes.graceful_decode.retryable_request import RetryableRequest
from fixserve_patches.shared.disk.process import DISK

_DEFAULT_PREFILL_STEP = 2048


class Scheduler(PrefillOwner):
    """The scheduler of a generation thread. Suspects run one at a time, until one fails alone."""

    def __init__(self, owner: ResponseGenerator) -> None:
        self._owner = owner
        self.running: list[RetryableRequest] = []
        self.waiting: deque[RetryableRequest] = deque()

    @property
    def _manager(self) -> Any:
        return getattr(self._owner, "apc_manager", None)

    def largest_step(self) -> int | None:
        return min(filter(None, (request.recovery.step for request in self.running)), default=None)

    def make_room(self, *, keep_own: bool) -> None:
        self._evict_all_but(self.running if keep_own else [])

    def may_repeat(self, step: str, is_undone: bool) -> bool:
        return is_undone and not upstream.has_ranks()

    def settle(self) -> None:
        """Take out the requests that have ended, and queue those that failed again."""
        active = [request for request in self.running if not request.is_closed]
        failed = [(request, request.failure) for request in active if request.failure]
        self.running = [request for request in active if not request.failure]
        if not failed:
            return
        settle_device()
        for request, failure in failed:  # leaves the newest, the likeliest cause, at the front
            if len(active) > 1 or self._goes_on(request, failure):
                record(failure.fix_id, "retried", f"a request after a {failure.cause}")
                request.alone = True
                self.waiting.appendleft(request)
            else:
                record(failure.fix_id, "refused", f"one request after a {failure.cause}")
                request.fail(failure.as_api_error())
                for neighbour in self.waiting:
                    neighbour.alone = False
        kinds = {failure.kind for _, failure in failed}
        if Kind.CORRUPT in kinds:
            DISK.write_queue.clear()
            self._evict_all_but([])
        elif Kind.OUT_OF_MEMORY in kinds:
            self._evict_all_but([each for each in active if each.recovery.keeps_own_cache])

    def _goes_on(self, request: RetryableRequest, failure: Failure) -> bool:
        usual = getattr(self._owner, "prefill_step_size", None) or _DEFAULT_PREFILL_STEP
        return failure.allows_retry(request.recovery, usual, len(request.delivered))

    def _evict_all_but(self, requests: list[RetryableRequest]) -> None:
        DISK.write_queue.write()  # it holds on to the states that it has yet to save
        if self._manager is not None:
            eviction.evict_all_but(self._manager, [request.prompt for request in requests])
        mx.clear_cache()

    def retries(self, idle: bool) -> list[RetryableRequest]:
        due: list[RetryableRequest] = []
        while self.waiting and not any(request.alone for request in (*self.running, *due)):
            if self.waiting[0].alone and (due or not idle):
                break
            due.append(self.waiting.popleft())
        return due

    @property
    def admits_new(self) -> bool:
        return not self.waiting and not any(r.alone or r.attempts > 2 for r in self.running)
