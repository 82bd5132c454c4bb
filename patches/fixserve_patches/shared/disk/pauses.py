"""Chooses the moment for a save that cannot be interrupted, from the pauses between requests."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fixserve_patches.shared.disk.read_cost import SMALL_BYTES

# An agent's next turn often comes sooner, and then takes the place of this one.
IDLE_SECONDS = 2.0
_BYTES_PER_IDLE_SECOND = 20e6
# A request that does meet a save then waits at most a twentieth of the pause before it.
_IDLE_PER_SAVING_SECOND = 20
_LONGEST_IDLE_SECONDS = 600.0
# The pauses seen may put a save off to this multiple of what its size asks for.
_MOST_POSTPONED = 3
# A pause like an earlier one may be this much longer or shorter.
_SPREAD = 1.2
_TOLERATED_RISK = 0.02
_REMEMBERED = 64


class Pauses:
    """Knows whether a request is running, and how long the latest pauses were."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # The garbage collector may end a reply that a program has dropped, while this is held.
        self._lock = threading.RLock()
        self._running = 0
        self._idle_since: float | None = None
        self._seen: deque[float] = deque(maxlen=_REMEMBERED)

    @property
    def is_busy(self) -> bool:
        """Return whether a request is running, or waiting to run."""
        return self._running > 0

    @property
    def idle_seconds(self) -> float:
        """The length of the present pause, or 0."""
        if self.is_busy or self._idle_since is None:
            return 0
        return self._clock() - self._idle_since

    @contextmanager
    def request(self) -> Iterator[None]:
        """Count a request as running. Enter this before it waits for any lock."""
        with self._lock:
            pause = self.idle_seconds
            if pause > IDLE_SECONDS:
                self._seen.append(pause)
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._idle_since = self._clock()
                self._running -= 1

    def idle_needed(self, size: int, seconds: float) -> float:
        """Return how long a pause must have lasted before a save of this size and duration."""
        if size <= SMALL_BYTES:
            return IDLE_SECONDS
        least = max(IDLE_SECONDS, size / _BYTES_PER_IDLE_SECOND, _IDLE_PER_SAVING_SECOND * seconds)
        least = min(least, _LONGEST_IDLE_SECONDS)
        with self._lock:
            seen = list(self._seen)
        latest = _MOST_POSTPONED * least
        after_pauses = [_SPREAD * pause for pause in seen if least < _SPREAD * pause < latest]
        # Of the moments just after such pauses, take the first with a low risk, or else the safest.
        starts = sorted([least, *after_pauses])
        return min(starts, key=lambda start: max(_risk(seen, start, seconds), _TOLERATED_RISK))


def _risk(pauses: list[float], start: float, seconds: float) -> float:
    """Return the share of these pauses that might have ended during such a save."""
    met = [pause for pause in pauses if start < _SPREAD * pause < _SPREAD**2 * (start + seconds)]
    return len(met) / max(len(pauses), 1)
