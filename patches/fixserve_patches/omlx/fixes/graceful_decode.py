"""Metal's watchdog or a lack of memory in a long prompt fails every request.

Goes on from the last good step of that prefill, in smaller ones.
"""

from fixserve import ModuleFix, Proceed, temporarily
from fixserve_patches.mlx.failure import StepsExhaustedError
from fixserve_patches.mlx.prefill import in_safe_steps
from fixserve_patches.omlx.adapter import scheduler

_REPORT = "https://github.com/jundot/omlx/issues/1387"
FIX = ModuleFix(__name__, links=[_REPORT], seams=scheduler.PREFILLS)


@FIX.around(scheduler.prefilling)
def _prefill(proceed: Proceed[object], owner: scheduler.Scheduler, /) -> object:
    stand_in = in_safe_steps(owner.model, FIX.id, cut=scheduler.cut_inputs)
    with temporarily(owner, "model", stand_in):
        return proceed()


@FIX.around(scheduler.prefilling, versions="<=0.3.8")
def _report_failure(
    proceed: Proceed[object], owner: scheduler.Scheduler, /, request: scheduler.Request
) -> object:
    """The app tells only the requests in its queues of an error, and this one is in none."""
    try:
        return proceed()
    except StepsExhaustedError:
        owner.waiting.appendleft(request)
        raise
