"""Remembers which prefill steps the device has failed, so that later prompts avoid them."""

from dataclasses import dataclass

from fixserve import attached
from fixserve_patches.shared.retry import EFFICIENT_STEP

_STEPS_AT_A_SLOW_LIMIT = 1000


@dataclass
class _Limit:
    """From a length of `context` on, a step may read at most `step` tokens."""

    context: int
    step: int
    uses: int = 0


class StepLimits:
    """Remembers, for one model, from which length of context on a step has to be smaller."""

    def __init__(self) -> None:
        self._limits: list[_Limit] = []
        # Where the latest step ended that could have been undone.
        self.guarded_up_to = 0

    def __bool__(self) -> bool:
        return bool(self._limits)

    def lower(self, position: int, failed: int, step: int) -> None:
        """Note that `step` tokens can be read at `position`, where `failed` could not."""
        # A failure at the very start says nothing of prompts that are shorter than that step.
        context = max(position + 1, failed)
        self._limits = [old for old in self._limits if old.context < context or old.step < step]
        self._limits.append(_Limit(context, step))

    def allowed(self, position: int, count: int) -> int:
        """Return how many of `count` tokens one step may read at `position`."""
        reached = [limit for limit in self._limits if position + count >= limit.context]
        lowest = min(reached, key=lambda limit: limit.step, default=None)
        if lowest is None or lowest.step >= count:
            return count
        step = lowest.step
        lowest.uses += 1
        # The cause may have been another program. Steps are counted, so that ranks agree.
        if step < EFFICIENT_STEP and lowest.uses >= _STEPS_AT_A_SLOW_LIMIT:
            lowest.step = 2 * step
            lowest.uses = 0
        return step


def step_limits_of(model: object) -> StepLimits:
    """Return the limits of a model, whichever server or app runs it."""
    return attached(model, "step_limits", StepLimits)
