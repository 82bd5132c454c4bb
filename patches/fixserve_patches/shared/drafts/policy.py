"""Chooses the length of a draft from what the running model has shown, and none if it would lose.

All costs are in plain steps, which are passes of the model over one token.
"""

import statistics
from collections import deque
from dataclasses import dataclass, field

# A pass reads the latest token and a draft, together so many. Metal's cost jumps past 32.
ROWS = (2, 4, 8, 16, 32)
_FIRST_TRY = 4
# A size that has not been measured is taken to cost this much more than the one below it.
_GUESSED_GROWTH = 1.25
_LEAST_GAIN = 1.15
# After a loss, so many plain steps for each lost one come before the next try.
_PATIENCE = 200
_ROUNDS_JUDGED = 12
# These are the first guesses at how often a match goes on: at 3 tokens, 4 to 7, 8 to 15, and so on.
_USUAL_CHANCES = (0.3, 0.5, 0.75, 0.88, 0.95)
_LEARNING_RATE = 0.03


@dataclass
class _Cost:
    """The latest costs of passes of one size, which hold until the model's token `expires`."""

    samples: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    expires: float = 0


class DraftPolicy:
    """Holds what drafts cost and save on one loaded model."""

    def __init__(self) -> None:
        self._tokens = 0
        self._chances = list(_USUAL_CHANCES)
        self._costs = {rows: _Cost() for rows in ROWS}
        self._gains: list[float] = []
        self._paused_until = 0.0

    def note_token(self, matched: int, was_guessed: bool) -> None:
        """Learn from a token that followed a match. That needs no draft to have been made."""
        self._tokens += 1
        if matched:
            group = _group_of(matched)
            self._chances[group] += _LEARNING_RATE * (was_guessed - self._chances[group])

    def note_round(self, rows: int, tokens: int, cost: float) -> None:
        """Learn from any step but a plain one: its pass had so many `rows`, and gave `tokens`."""
        if known := self._costs.get(rows):
            if known.expires < self._tokens:
                known.samples.clear()
            known.samples.append(cost)
            known.expires = self._tokens + _PATIENCE * max(cost, 1)
        # The sum also has what the sizes do not tell, such as going back after a wrong draft.
        self._gains.append(tokens - cost)
        if len(self._gains) >= _ROUNDS_JUDGED:
            self._paused_until = self._tokens - _PATIENCE * sum(self._gains)
            self._gains.clear()

    def rows_for(self, matched: int) -> int:
        """Return the best size of a pass whose first token has carried a match to this length."""
        if self._tokens < self._paused_until:
            return 1
        best_rows = 1
        best_speed = _LEAST_GAIN
        cost = 1.0
        for rows in ROWS:
            measured = self._measured(rows)
            cost = measured or cost * _GUESSED_GROWTH
            speed = self._expected_tokens(matched, rows) / cost
            if speed > best_speed:
                best_rows = rows
                best_speed = speed
            # Larger sizes are tried one at a time, so that a slow machine loses little.
            if not measured and rows >= _FIRST_TRY and not self._knows_larger_than(rows):
                break
        return best_rows

    def _measured(self, rows: int) -> float | None:
        known = self._costs[rows]
        is_current = known.samples and self._tokens <= known.expires
        return statistics.median_low(known.samples) if is_current else None

    def _knows_larger_than(self, rows: int) -> bool:
        return any(self._measured(larger) for larger in ROWS if larger > rows)

    def _expected_tokens(self, matched: int, rows: int) -> float:
        expected = 1.0
        chance = 1.0
        for length in range(matched, matched + rows - 1):
            chance *= self._chances[_group_of(length)]
            expected += chance
        return expected


def _group_of(matched: int) -> int:
    return min(max(matched.bit_length() - 2, 0), len(_USUAL_CHANCES) - 1)
