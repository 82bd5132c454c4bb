"""Metal's watchdog or a lack of memory fails every request.

A prefill goes on from its last good step, in smaller ones. After an error in a reply, the
interrupted requests run one at a time and go on where they stopped.
"""

from fixserve import ModuleFix, Proceed, attached, temporarily
from fixserve_patches.mlx.adapter.core import Array, Processors, Sampler, mx
from fixserve_patches.mlx.failure import Failure
from fixserve_patches.mlx.prefill import in_safe_steps, prefill_owner
from fixserve_patches.mlx.processors import steering
from fixserve_patches.omlx.adapter import scheduler
from fixserve_patches.omlx.adapter.scheduler import Output, Request, Scheduler, StepOutput
from fixserve_patches.omlx.fixes.graceful_decode.resumer import Resumer

_REPORT = "https://github.com/jundot/omlx/issues/1387"
FIX = ModuleFix(__name__, links=[_REPORT], seams=scheduler.RECOVERY)


class _PrefillError(Exception):
    """Carries a failure out of a prefill. The app would give up its request on a RuntimeError."""

    def __init__(self, request: Request, failure: Failure) -> None:
        super().__init__(failure.message)
        self.request = request
        self.failure = failure


def _resumer_of(owner: Scheduler) -> Resumer:
    return attached(owner, "resumer", lambda: Resumer(owner))


@FIX.around(scheduler.adding)
def _add(proceed: Proceed[None], owner: Scheduler, /, request: Request) -> None:
    first_state = scheduler.state_of(request)
    proceed()
    _resumer_of(owner).track(request, first_state)


@FIX.around(scheduler.stepping)
def _step(proceed: Proceed[StepOutput], owner: Scheduler, /) -> StepOutput:
    resumer = _resumer_of(owner)
    only_victim = None
    try:
        with prefill_owner.set(resumer):
            return resumer.end_step(proceed())
    except _PrefillError as error:
        failure = error.failure
        if failure.is_final:  # its steps were undone, so the batch beside it is sound
            only_victim = error.request
    except Exception as error:
        if not resumer.can_cure(error):
            raise
        failure = Failure.of(error, FIX.id)
    return resumer.recover(failure, only_victim)


@FIX.around(scheduler.scheduling)
def _schedule(
    proceed: Proceed[tuple[list[Request], list[Output]]], owner: Scheduler, /
) -> tuple[list[Request], list[Output]]:
    resumer = _resumer_of(owner)
    with resumer.admitting(), resumer.sparse_prefill:
        scheduled, rejections = proceed()
    resumer.note_unsent(rejections)
    return scheduled, rejections


@FIX.after(scheduler.preparing_to_sample)
def _start_attempt(
    result: tuple[Sampler, Processors], owner: Scheduler, /, request: Request | None = None
) -> tuple[Sampler, Processors]:
    if request is None:
        return result
    resumer = _resumer_of(owner)
    # A sparse prefill has no function of its own. It comes between this call and the next step's.
    resumer.sparse_prefill.close()
    if request.specprefill_indices is not None:
        resumer.sparse_prefill.enter_context(temporarily(owner, "model", _guarded_model(owner)))

    delivered = resumer.start_attempt(request)
    if not delivered:
        return result
    sampler, processors = result
    return sampler, [*(processors or []), steering(delivered)]


@FIX.before(scheduler.preparing_to_stop)
def _end_sparse_prefill(owner: Scheduler, /) -> None:
    """Give the app its own model back, which it needs to start the reply."""
    _resumer_of(owner).sparse_prefill.close()


@FIX.before(scheduler.mapping_positions)
def _evaluate_positions(all_positions: Array) -> None:
    """Evaluate the positions now. They would be lost if a failed step were the first to do so."""
    mx.eval(all_positions)


@FIX.around(scheduler.prefilling)
def _prefill(proceed: Proceed[object], owner: Scheduler, /, request: Request) -> object:
    try:
        with temporarily(owner, "model", _guarded_model(owner)):
            return proceed()
    except Exception as error:
        if not _resumer_of(owner).can_cure(error):
            raise
        failure = Failure.of(error, FIX.id)
    raise _PrefillError(request, failure)


@FIX.around(scheduler.interleaving)
def _prefill_one_step(
    proceed: Proceed[object], owner: Scheduler, /, state: scheduler.InterleavedPrefill
) -> object:
    return _prefill(proceed, owner, state.request)


def _guarded_model(owner: Scheduler) -> object:
    return in_safe_steps(owner.model, FIX.id, cut=scheduler.cut_inputs)


@FIX.after(scheduler.responding)
def _hold_back(
    result: tuple[list[Output], set[str]], owner: Scheduler, /
) -> tuple[list[Output], set[str]]:
    outputs, finished_ids = result
    return _resumer_of(owner).only_new(outputs), finished_ids
