"""One exception, corrupt token or failed allocation ends a batched model until it is loaded again.

Starts the generation loop again. The interrupted requests run one at a time and go on where they
stopped, and one that fails alone twice gets an error. No bad token id reaches the model. After
Metal's watchdog or a lack of memory a prefill goes on from its last good step, in smaller ones.
"""

import math
from contextlib import closing
from typing import Any

from fixserve import Changes, ModuleFix, Proceed, Scoped, attached
from fixserve_patches.lm_studio.adapter import engine
from fixserve_patches.lm_studio.fixes.graceful_decode.retryable_request import (
    InterruptedAttemptError,
    RetryableRequest,
)
from fixserve_patches.lm_studio.fixes.graceful_decode.scheduler import Scheduler, submitted
from fixserve_patches.lm_studio.replay import attempt
from fixserve_patches.mlx.adapter.cache_shape import find_flaw
from fixserve_patches.mlx.adapter.core import Array, Sampler
from fixserve_patches.mlx.failure import BadTokenError, Failure
from fixserve_patches.mlx.prefill import prefill_owner, with_safe_step
from fixserve_patches.mlx.recovery import settle_device
from fixserve_patches.mlx.token_ids import TokenIdGuard
from fixserve_patches.mlx_lm.adapter.cache_rows import WRITE_POSITION

_REPORTS = [f"https://github.com/lmstudio-ai/mlx-engine/issues/{number}" for number in (359, 363)]
FIX = ModuleFix(__name__, links=_REPORTS, seams=(*engine.BATCHED, WRITE_POSITION))

# With no request to blame, the loop itself is broken.
_MOST_IDLE_FAILURES = 3
_guard = TokenIdGuard(FIX.id)
_of_this_thread = Scoped[Scheduler]()


def _scheduler_of(kit: engine.BatchedKit) -> Scheduler:
    return attached(kit, "scheduler", lambda: Scheduler(kit))


@FIX.around(engine.generation_loop)
def _keep_running(proceed: Proceed[None], kit: engine.BatchedKit, /) -> None:
    """Start the kit's generation loop again after each failure."""
    scheduler = _scheduler_of(kit)
    idle_failures = 0
    while True:
        try:
            with _of_this_thread.set(scheduler), prefill_owner.set(scheduler):
                proceed()
        except Exception as error:
            failure = Failure.of(error, FIX.id)
            if not engine.has_started(kit) or idle_failures == _MOST_IDLE_FAILURES:
                scheduler.close(failure.as_api_error())
                raise
        else:
            return scheduler.close(engine.types.RequestCancelled())
        kit.model = kit.model or scheduler.model
        verdict = scheduler.interrupt(failure)
        was_idle = not verdict.retried and verdict.refused is None
        idle_failures = idle_failures + 1 if was_idle else 0
        engine.forget_batch(kit, and_caches=verdict.discards_caches)
        if verdict.evicts_all_but is not None:
            engine.make_room_in_batched(kit, [request.prompt for request in verdict.evicts_all_but])
        settle_device()
        scheduler.resume()


@FIX.before(engine.making_generator)
def _keep_model(kit: engine.BatchedKit, /) -> None:
    _scheduler_of(kit).model = kit.model


@FIX.around(engine.batching)
def _generate(proceed: Proceed[Any], /) -> engine.Results:
    request = RetryableRequest()
    while True:
        try:
            with closing(attempt(proceed, request, submitted)) as results:
                yield from filter(request.take_result, results)
            return
        except InterruptedAttemptError:
            continue


@FIX.before(engine.submitting)
def _submit(sampler: Sampler) -> Changes:
    request = submitted.get()
    return {"sampler": request.steered(sampler)} if request else None


@FIX.after(engine.restoring)
def _restore(result: Any, kit: engine.BatchedKit, /) -> None:
    """Drop a restored cache that is damaged, or that the request must do without."""
    flaw = find_flaw(result.restored.prompt_cache) if result.restored else None
    if flaw:
        FIX.record("retried", f"recomputing a prompt, because its cache is damaged: {flaw}")
    if flaw or _scheduler_of(kit).runs_cold:
        result.restored = None


@FIX.around(engine.fetching)
def _fetch(proceed: Proceed[object], /, prompt_tokens: list[int]) -> object:
    scheduler = _of_this_thread.get()
    if scheduler is not None and scheduler.runs_cold:
        return None, [], prompt_tokens  # no cache, no cached tokens, and all left to read
    return proceed()


@FIX.around(engine.prefilling)
def _prefill(proceed: Proceed[int], batch: object, /) -> int:
    return with_safe_step(proceed, batch, FIX.id)


@FIX.around(engine.ending_prefill)
def _end_prefill(proceed: Proceed[object], batch: object, /) -> object:
    return with_safe_step(proceed, batch, FIX.id, is_last=True)


@FIX.after(engine.sampling)
def _sample(result: Array, /, logprobs: Array) -> Array:
    return _guard.clamp(result, logprobs.shape[-1])


@FIX.before(engine.decoding)
def _decode(batch: engine.OwnBatch, /) -> None:
    engine.replace_input(batch, _guard.clamp_again)


@FIX.before(engine.responding)
def _check(token: int, token_logprob: float) -> None:
    _guard.check(token)
    if math.isnan(token_logprob):
        raise BadTokenError(FIX.id, "log-probabilities that are not numbers", None)
