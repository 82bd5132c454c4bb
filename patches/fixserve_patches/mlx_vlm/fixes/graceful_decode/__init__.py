"""One exception while generating fails every request in the batch.

Runs the interrupted requests again one at a time, each from where it stopped. The one that fails
alone gets an error. After Metal's watchdog or a lack of memory a prefill goes on from its last good
step, in smaller ones, also on 0.4 and in a cluster.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from fixserve import Changes, ModuleFix, Proceed, attached
from fixserve_patches.mlx.adapter.core import Array, Processor
from fixserve_patches.mlx.prefill import prefill_owner, with_safe_step
from fixserve_patches.mlx.processors import steering
from fixserve_patches.mlx_vlm.adapter import cluster, eviction, generation, server, upstream
from fixserve_patches.mlx_vlm.adapter.types import ResponseGenerator
from fixserve_patches.mlx_vlm.fixes.graceful_decode import one_at_a_time
from fixserve_patches.mlx_vlm.fixes.graceful_decode.ranks import RankScheduler
from fixserve_patches.mlx_vlm.fixes.graceful_decode.scheduler import Scheduler
from fixserve_patches.mlx_vlm.state import generation_state

FIX = ModuleFix(__name__, serving=True, seams=(*generation.STEPS, *eviction.SEAMS, *cluster.SEAMS))


def _scheduler_of(owner: ResponseGenerator) -> Scheduler:
    make = RankScheduler if upstream.has_ranks() else Scheduler
    return attached(owner, "scheduler", lambda: make(owner))


@FIX.around(server.receiving)
def _collect(proceed: Proceed[Any], owner: ResponseGenerator, /, active: bool) -> object:
    scheduler = _scheduler_of(owner)
    retries = scheduler.retries(is_busy=active)
    if retries or not scheduler.accepts_new:
        return retries, False
    arrived, should_stop = proceed()
    # A reply that can be paused has a queue of the server's own making.
    pausable = [request for request in arrived if getattr(request, "session", None)]
    others = [request for request in arrived if not getattr(request, "session", None)]
    return pausable + [scheduler.start(request) for request in others], should_stop


@FIX.after(server.cancelling)
def _cancellations(result: Iterable[int], owner: ResponseGenerator, /) -> set[int]:
    return _scheduler_of(owner).cancel(result)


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
        _scheduler_of(owner).close()


@FIX.around(cluster.exchanging)
def _exchange(proceed: Proceed[list[cluster.Message]], /, value: Any) -> list[cluster.Message]:
    scheduler = prefill_owner.get()
    if isinstance(scheduler, RankScheduler) and cluster.is_schedule(value):
        return scheduler.agree_on_schedule(value, lambda message: proceed(value=message))
    return proceed()


@FIX.around(generation.streaming)
def _resume_alone(proceed: Proceed[Iterator[object]], /, **given: Any) -> Iterator[object]:
    if given.get("prompt_cache") is not None:  # a caller's own cache would have the prompt twice
        return proceed()
    return one_at_a_time.resuming(proceed, given, FIX.id)


@FIX.before(generation.generating, versions=upstream.ONE_STAGE)
def _prefill_alone(input_ids: Array, model: object) -> Changes:
    request = one_at_a_time.starting.get()
    if request is None:
        return None
    return {"model": one_at_a_time.GuardedModel(model, request, input_ids.shape[1], FIX.id)}
