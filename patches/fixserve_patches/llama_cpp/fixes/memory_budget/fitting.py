"""Finds the context size and the prefill step that fit a budget, by making trial contexts.

llama.cpp allocates a whole context at once, so one that is too large must never be made.
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from fixserve_patches.llama_cpp.fixes.memory_budget.costs import Costs

# llama.cpp rounds a context up to a multiple of this.
_CELLS = 256
# Below this a GPU reads a prompt much more slowly.
_QUICK_STEP = 128
_SMALLEST_STEP = 32
# Each trial is at most this many times the last one that fitted, so that none goes far over.
_GROWTH = 4
_MOST_TRIALS = 12
# These are the checkpoint that the next turn resumes from, the one after it, and a copy of that.
NEWEST_CHECKPOINTS = 3


class Fit(NamedTuple):
    """The tokens that a prompt and its reply may have, and the size of a prefill step."""

    tokens: int
    step: int


def best_fit(
    wanted: Fit, budget: int, try_context: Callable[[Fit], Costs], *, may_cut_step: bool
) -> Fit:
    """Return the context and the step that come nearest to those that are `wanted`.

    The large step is given up first, then the context's length, then a hybrid's checkpoints. The
    step goes below 128 only where not even the smallest context fits otherwise.
    """
    costs_of = cache(try_context)

    def needed(step: int, checkpoints: int, tokens: int) -> int:
        costs = costs_of(Fit(tokens, step))
        return costs.taken(tokens, step) + checkpoints * costs.recurrent_bytes

    quick = min(wanted.step, _QUICK_STEP) if may_cut_step else wanted.step
    smallest = min(wanted.step, _SMALLEST_STEP) if may_cut_step else wanted.step
    tokens = _longest(wanted.tokens, budget, partial(needed, quick, NEWEST_CHECKPOINTS))
    if tokens == wanted.tokens:
        steps = _halving(wanted.step, quick)
        fitting = (step for step in steps if needed(step, NEWEST_CHECKPOINTS, tokens) <= budget)
        return Fit(tokens, next(fitting))
    if tokens:
        return Fit(tokens, quick)
    for step in _halving(quick, smallest):
        if tokens := _longest(wanted.tokens, budget, partial(needed, step, 0)):
            return Fit(tokens, step)
    # Not even the smallest context fits when it is full, so only a part of it is used.
    cells = min(wanted.tokens, _CELLS)
    taken = partial(costs_of(Fit(cells, smallest)).taken, step=smallest)
    tokens = bisect_right(range(1, cells + 1), budget, key=taken)
    return Fit(max(tokens, 1), smallest)


def _halving(first: int, last: int) -> list[int]:
    """Return the steps from `first` down to `last`, each half of the one before."""
    steps = [first]
    while steps[-1] > last:
        steps.append(max(steps[-1] // 2, last))
    return steps


def _longest(wanted: int, budget: int, needed: Callable[[int], int]) -> int:
    """Return the longest context that was tried and fits, or 0.

    Each trial is where the line through the last two meets the budget. The cost is not one line:
    a sliding window stops growing, and attention overtakes the logits in the workspace.
    """
    best = 0
    size = min(wanted, _CELLS)
    earlier_size = 0
    earlier_cost = 0
    for _ in range(_MOST_TRIALS):
        cost = needed(size)
        if cost <= budget:
            best = size
        if best in (0, wanted):
            break
        reach = float(2 * size)
        if earlier_size:
            slope = max((cost - earlier_cost) / (size - earlier_size), 1)
            reach = min(size + (budget - cost) / slope, _GROWTH * best)
        earlier_size = size
        earlier_cost = cost
        size = wanted if reach >= wanted else int(reach) // _CELLS * _CELLS
        if size <= best or size == earlier_size:
            break
    return best
