"""The policy after a failure: its kind, the next step size, what is kept, and when to give up.

Every MLX server and app follows it, for a step of a prefill and for a whole request.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from fixserve_patches.shared.checkpoints.tokens import common_length, length

# In smaller steps a prefill gets slower, most of all on a mixture of experts.
_EFFICIENT_STEP = 256
_SMALLEST_STEP = 32
_MOST_INTERRUPTIONS = 3
_STEPS_AT_A_SLOW_LIMIT = 1000


class Kind(Enum):
    """The kinds of failure that each have their own cure."""

    WATCHDOG = "GPU timeout"
    OUT_OF_MEMORY = "lack of memory"
    INTERRUPTED = "GPU reset"
    CORRUPT = "corrupt output"
    OTHER = "failure"

    @property
    def is_of_the_device(self) -> bool:
        """Whether the device is the cause, so that the request and its cache are sound."""
        return self not in (Kind.CORRUPT, Kind.OTHER)


# Metal's texts are localised, so its codes are matched too.
_SIGNS = {
    Kind.OUT_OF_MEMORY: r"malloc\]|bad_alloc|out ?of ?memory|insufficient memory"
    r"|unable to allocate|failed to create metal shared event",
    Kind.INTERRUPTED: r"innocent ?victim|victim of gpu error",
    Kind.WATCHDOG: r"impacting ?interactivity|\(0000000e:|gpu (timeout|hang)"
    r"|CallbackError(Timeout|Hang)|the launch timed out",
}


def kind_of(error: BaseException) -> Kind:
    """Tell from an exception of MLX's what has gone wrong."""
    if isinstance(error, MemoryError):
        return Kind.OUT_OF_MEMORY
    for kind, sign in _SIGNS.items():
        if re.search(sign, str(error), re.IGNORECASE):
            return kind
    return Kind.OTHER


def smaller_step(step: int) -> int:
    """Return the step to try after this one. Few tries are best, as macOS counts GPU errors."""
    power_of_two = 1 << ((step - 1).bit_length() - 1)
    if step > _EFFICIENT_STEP:
        return max(power_of_two // 2, _EFFICIENT_STEP)
    return max(power_of_two, _SMALLEST_STEP)


@dataclass
class Recovery:
    """Says how to try a piece of work again, after the failures that it has had.

    `step` bounds its prefill step. A `cold` attempt takes nothing from a cache, and only after
    corrupt output are its caches discarded. When memory runs out, other conversations' caches
    leave it first, and its own only once `keeps_own_cache` is False.
    """

    step: int | None = None
    cold: bool = False
    was_corrupt: bool = False
    keeps_own_cache: bool = True
    _failures: int = 0
    _interruptions: int = 0
    _delivered: int = 0

    def goes_on_after(self, kind: Kind, step: int, delivered: int = 0) -> bool:
        """Plan the next attempt, or return False to give up.

        The one that failed read `step` tokens at a time, and the client has `delivered` tokens.
        """
        if not kind.is_of_the_device:
            is_untried = not (self.was_corrupt if kind is Kind.CORRUPT else self.cold)
            self.cold = True
            self.was_corrupt |= kind is Kind.CORRUPT
            return is_untried
        if delivered > self._delivered:
            self._delivered = delivered
            self._failures = self._interruptions = 0
        if kind is Kind.INTERRUPTED:
            self._interruptions += 1
            return self._interruptions <= _MOST_INTERRUPTIONS
        self._failures += 1
        if step <= _EFFICIENT_STEP and self._failures == 1:
            return True  # a passing error should not make a prefill slow
        # Once there are tokens, the prompt has been read in steps of this size.
        if step > (_EFFICIENT_STEP if delivered else _SMALLEST_STEP):
            self.step = smaller_step(step)
            return True
        if kind is Kind.OUT_OF_MEMORY and self.keeps_own_cache:
            self.keeps_own_cache = False
            return True
        return False


@dataclass
class _Limit:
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
        if step < _EFFICIENT_STEP and lowest.uses >= _STEPS_AT_A_SLOW_LIMIT:
            lowest.step, lowest.uses = 2 * step, 0
        return step


def own_caches(keys: Sequence[bytes], prompts: Sequence[bytes]) -> set[bytes]:
    """Choose, of the caches with these tokens, those that the prompts would go on from."""
    kept = set[bytes]()
    for prompt in prompts:
        shared = {key: common_length(key, prompt) for key in keys}
        related = [key for key in keys if 2 * shared[key] > length(key)]
        # A cache that cannot be trimmed is of use only if the prompt starts with all of it.
        whole = [key for key in related if shared[key] == length(key)]
        kept.update(max(group, key=shared.__getitem__) for group in (related, whole) if group)
    return kept
