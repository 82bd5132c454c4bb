"""One exception while generating fails every request in the batch.

Runs the interrupted requests again one at a time, each from where it stopped. The one that fails
alone gets an error. After Metal's watchdog or a lack of memory a prefill goes on from its last good
step, in smaller ones.
"""

from collections.abc import Iterable
from typing import Any

from fixserve import ModuleFix, Proceed, attached
from fixserve_patches.mlx.adapter.core import Processor
from fixserve_patches.mlx.prefill import prefill_owner, with_safe_step
from fixserve_patches.mlx.processors import steering
from fixserve_patches.mlx_vlm.adapter import eviction, generation, server, upstream
from fixserve_patches.mlx_vlm.adapter.types import ResponseGenerator
from fixserve_patches.mlx_vlm.fixes.graceful_decode.retryable_request import RetryableRequest
from fixserve_patches.mlx_vlm.fixes.graceful_decode.scheduler import Scheduler
from fixserve_patches.mlx_vlm.state import generation_state

FIX = ModuleFix(
    __name__, affects=upstream.STAGED, serving=True, seams=(*generation.STEPS, *eviction.SEAMS)
)


def _scheduler_of(owner: ResponseGenerator) -> Scheduler:
    return attached(owner, "scheduler", lambda: Scheduler(owner))


@FIX.around(server.receiving)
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


@FIX.after(server.cancelling)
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


@FIX.after(server.making_processors)
def _make_processors(result: list[Processor], owner: ResponseGenerator, /, args: object) -> None:
    if (delivered := generation_state(args).delivered) and owner.draft_model is None:
        result.append(steering(delivered))


@FIX.around(generation.prefilling)
def _prefill(proceed: Proceed[int], batch: object, /) -> int:
    return with_safe_step(proceed, batch, FIX.id)


@FIX.around(generation.ending_prefill)
def _end_prefill(proceed: Proceed[object], batch: object, /) -> object:
    return with_safe_step(proceed, batch, FIX.id, is_last=True)


@FIX.around(server.generation_loop)
def _run(proceed: Proceed[object], owner: ResponseGenerator, /) -> None:
    try:
        with prefill_owner.set(_scheduler_of(owner)):
            proceed()
    finally:  # the model is being unloaded, or a failure was the thread's last act
        scheduler = _scheduler_of(owner)
        for request in (r for r in (*scheduler.running, *scheduler.waiting) if not r.is_closed):
            stopped = RuntimeError("The model was unloaded. Send the request again.")
            request.fail(request.failure.as_api_error() if request.failure else stopped)
