"""Feeds mlx-vlm's generation loop from the retry queue, and carries out its verdicts."""

from collections.abc import Iterable
from typing import Any

from fixserve_patches.mlx.adapter.core import mx
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.prefill import PrefillOwner
from fixserve_patches.mlx.recovery import DEFAULT_PREFILL_STEP, judge, settle_device
from fixserve_patches.mlx_vlm.adapter import eviction
from fixserve_patches.mlx_vlm.adapter.types import ResponseGenerator
from fixserve_patches.mlx_vlm.fixes.graceful_decode.retryable_request import RetryableRequest
from fixserve_patches.shared.disk.process import DISK
from fixserve_patches.shared.retry import Kind, RetryQueue, Verdict

_UNLOADED = "The model was unloaded. Send the request again."


class Scheduler(PrefillOwner):
    """The scheduler of a generation thread."""

    def __init__(self, owner: ResponseGenerator) -> None:
        self._owner = owner
        self._queue = RetryQueue[RetryableRequest]()

    @property
    def _manager(self) -> Any:
        return getattr(self._owner, "apc_manager", None)

    def largest_step(self) -> int | None:
        return self._queue.largest_step

    def make_room(self, *, keep_own: bool) -> None:
        self._evict_all_but(self._queue.running if keep_own else [])

    def may_repeat(self, step: str, is_undone: bool) -> bool:
        return is_undone

    @property
    def accepts_new(self) -> bool:
        """Return whether the loop may take requests from the server's own queue."""
        return self._queue.accepts_new

    def start(self, queued: Any) -> Any:
        """Return the first attempt at a request that has just arrived."""
        request = RetryableRequest(queued)
        self._queue.start(request)
        return request.attempt()

    def retries(self, *, is_busy: bool) -> list[Any]:
        """Deal with any failure since the last round, and return the attempts that are due."""
        self._queue.remove_if(lambda request: request.is_closed)
        failures = {each: each.failure for each in self._queue.running if each.failure}
        if failures:
            self.recover(list(failures), max(failures.values(), key=_severity))
        attempts = []
        while request := self._queue.start_next(is_busy=is_busy):
            attempts.append(request.attempt())
        return attempts

    def cancel(self, numbers: Iterable[int]) -> set[int]:
        """End the requests with these numbers, and return the uids that the server is to drop."""
        cancelled = set(numbers)
        for request in self.open_requests():
            if request.number in cancelled:
                request.close()
                if request.uid is not None and not request.failure:
                    cancelled.add(request.uid)
        return cancelled

    def close(self) -> None:
        """Fail the requests that are left when the generation thread ends."""
        for request in self.open_requests():
            failure = request.failure
            request.fail(failure.as_api_error() if failure else RuntimeError(_UNLOADED))

    def open_requests(self) -> list[RetryableRequest]:
        """Return the requests whose replies have not ended."""
        requests = self._queue.running + self._queue.waiting
        return [request for request in requests if not request.is_closed]

    def recover(
        self, failed: list[RetryableRequest], failure: Failure
    ) -> Verdict[RetryableRequest]:
        """Queue the failed requests again, and carry out the verdict on them."""
        settle_device()
        usual_step = getattr(self._owner, "prefill_step_size", None) or DEFAULT_PREFILL_STEP
        verdict = judge(self._queue, failed, failure, usual_step)
        if verdict.refused is not None:
            verdict.refused.fail(failure.as_api_error())
        if verdict.discards_caches:
            DISK.write_queue.clear()
            self._evict_all_but([])
        elif verdict.evicts_all_but is not None:
            self._evict_all_but(verdict.evicts_all_but)
        return verdict

    def _evict_all_but(self, requests: list[RetryableRequest]) -> None:
        DISK.write_queue.write()  # it holds on to the states that it has yet to save
        if self._manager is not None:
            eviction.evict_all_but(self._manager, [request.prompt for request in requests])
        mx.clear_cache()


def _severity(failure: Failure) -> tuple[bool, bool]:
    """Rank the failures of batches that failed in one round, by how much their cure evicts."""
    return failure.kind is Kind.CORRUPT, failure.kind is Kind.OUT_OF_MEMORY
