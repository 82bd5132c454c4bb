"""Says when exact repetition is a loop. All sizes are in tokens."""

from collections.abc import Sequence
from typing import NamedTuple

# This is the longest stretch whose repetition is looked for.
LONGEST_PERIOD = 512
CHECK_EVERY = 64
_CODE_POINTS = 0x110000


class Bound(NamedTuple):
    """A stretch may come `repeats` times in a row, but for at `least` and at `most` so long."""

    repeats: int
    least: int
    most: int

    def run_for(self, period: int) -> int:
        """Return the length of the run at which a stretch of this length is a loop."""
        return min(max(self.repeats * period, self.least), self.most)


# Closing a thought loses nothing, so that is done early.
IN_REASONING = Bound(repeats=4, least=1024, most=2048)
# This leaves room for a phrase that is asked for 1,000 times, or 500 equal rows of 40 tokens.
IN_AN_ANSWER = Bound(repeats=1024, least=4096, most=20480)
# A file may well be repetitive, and a call that is cut is lost.
IN_A_CALL = Bound(*(8 * size for size in IN_AN_ANSWER))


def is_a_loop(tokens: Sequence[int], bound: Bound) -> bool:
    """Return whether the tokens end with a run of exact repeats that reaches the bound."""
    if len(tokens) < bound.least:
        return False
    period = _period_at_end_of(tokens)
    if period is None:
        return False
    length = bound.run_for(period)
    run = tokens[-length:]
    return len(run) == length and run[period:] == run[:-period]


def _period_at_end_of(tokens: Sequence[int]) -> int | None:
    """Return the only period that a long run at the end can have, or None if there is none."""
    # As a text, the tokens can be searched in linear time.
    text = "".join([chr(token % _CODE_POINTS) for token in tokens[-2 * LONGEST_PERIOD :]])
    shift = text.find(text[:LONGEST_PERIOD], 1)
    return shift if shift > 0 else None
