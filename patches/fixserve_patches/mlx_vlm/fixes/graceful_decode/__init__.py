"""One exception while generating fails every request in the batch.

Runs the interrupted requests again one at a time, each from where it stopped. The one that fails
alone gets an error.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

from fixserve import ModuleFix, Proceed, attached, record
from fixserve_patches.features.mlx.adapter.core import Processor
from fixserve_patches.features.mlx.processors import steering
from fixserve_patches.mlx_vlm.adapter import server, upstream
from fixserve_patches.mlx_vlm.adapter.types import ResponseGenerator
from fixserve_patches.mlx_vlm.fixes.graceful_decode.retryable_request import RetryableRequest

FIX = ModuleFix(__name__, affects=upstream.STAGED, serving=True)


class _Scheduler:
    """The scheduler of a generation thread. Suspects run one at a time, until one fails alone."""

    def __init__(self) -> None:
        self.running: list[RetryableRequest] = []
        self.waiting: deque[RetryableRequest] = deque()

    def settle(self) -> None:
        failed = [request for request in self.running if request.failure and not request.is_closed]
        self.running = [r for r in self.running if not (r.failure or r.is_closed)]
        for request in failed:  # leaves the newest, the likeliest cause, at the front
            failure = request.failure
            assert failure is not None
            if request.alone:
                record(failure.fix_id, "refused", f"one request after a {failure.kind}")
                request.fail(failure.as_api_error())
                for neighbour in self.waiting:
                    neighbour.alone = False
            else:
                record(failure.fix_id, "retried", f"a request after a {failure.kind}")
                request.alone = True
                self.waiting.appendleft(request)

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


def _scheduler_of(owner: ResponseGenerator) -> _Scheduler:
    return attached(owner, "scheduler", _Scheduler)


@FIX.at(server.receiving)
def _collect(proceed: Proceed[Any], owner: ResponseGenerator, /, active: bool) -> object:
    scheduler = _scheduler_of(owner)
    scheduler.settle()
    pausable, should_stop = [], False
    if not (due := scheduler.retries(idle=not active)) and scheduler.admits_new:
        arrived, should_stop = proceed()
        # A reply that can be paused has a queue of the server's own making.
        pausable = [r for r in arrived if getattr(r, "session", None)]
        due = [RetryableRequest(r) for r in arrived if not getattr(r, "session", None)]
    scheduler.running += due
    return [*pausable, *(request.attempt() for request in due)], should_stop


@FIX.at(server.cancelling)
def _cancellations(result: Iterable[int], owner: ResponseGenerator, /) -> set[int]:
    scheduler, cancelled = _scheduler_of(owner), set(result)
    for request in [*scheduler.running, *scheduler.waiting]:
        if request.number in cancelled:
            request.fail(None)
        if request.is_closed and request in scheduler.waiting:
            scheduler.waiting.remove(request)
        elif request.number in cancelled and request.uid is not None and not request.failure:
            cancelled.add(request.uid)
    return cancelled


@FIX.at(server.making_processors)
def _make_processors(result: list[Processor], owner: ResponseGenerator, /, args: object) -> None:
    if (delivered := getattr(args, "fixserve_delivered", None)) and owner.draft_model is None:
        result.append(steering(delivered))


@FIX.at(server.generation_loop)
def _run(proceed: Proceed[object], owner: ResponseGenerator, /) -> None:
    try:
        proceed()
    finally:  # the model is being unloaded, or a failure was the thread's last act
        scheduler = _scheduler_of(owner)
        for request in (r for r in (*scheduler.running, *scheduler.waiting) if not r.is_closed):
            stopped = RuntimeError("The model was unloaded. Send the request again.")
            request.fail(request.failure.as_api_error() if request.failure else stopped)
