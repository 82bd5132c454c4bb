"""Bounds what a server writes to its disk cache in an hour.

The rule is the same on every server:

- In any hour it writes at most its budget, `disk_cache_bytes`.
- Once it has written half of that, a state waits until the time since the last write has earned
  its size, at half a budget an hour. So the rest of the hour is not left with nothing.
- What only an edit of an earlier turn would need is written only from the first quarter.
- A clean exit and a change of model write in any case. Their bytes count like any others.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

HOUR = 3600.0


class WriteAllowance:
    """The writes of the last hour. Any thread may use it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._writes: deque[tuple[float, int]] = deque()

    def spend(self, size: int) -> None:
        """Count bytes that were written, whether or not their file is kept."""
        with self._lock:
            self._writes.append((self._clock(), size))

    def left(self, budget: int) -> int:
        """Return the bytes that may be written now, for a state that cannot wait."""
        return max(budget - sum(size for _, size in self._last_hour()), 0)

    def spare(self, budget: int) -> int:
        """Return the bytes that may go to checkpoints which only an edit would need."""
        return max(self.left(budget) - 3 * budget // 4, 0)

    def seconds_until(self, size: int, budget: int) -> float:
        """Return how long a state of this size has to wait, if nothing else is written."""
        if size > budget:
            return math.inf
        writes = self._last_hour()
        if not writes or not size:
            return 0
        earned_at = writes[-1][0] + HOUR * size / (budget / 2)
        allowed_at = min(earned_at, _when_at_most(writes, budget / 2))
        fits_at = _when_at_most(writes, budget - size)
        return max(max(allowed_at, fits_at) - self._clock(), 0)

    def _last_hour(self) -> list[tuple[float, int]]:
        with self._lock:
            while self._writes and self._writes[0][0] + HOUR <= self._clock():
                self._writes.popleft()
            return list(self._writes)


def _when_at_most(writes: list[tuple[float, int]], most: float) -> float:
    """Return the time from which no more than `most` bytes of these are within the last hour."""
    total = 0
    for written_at, size in reversed(writes):
        total += size
        if total > most:
            return written_at + HOUR
    return -math.inf
