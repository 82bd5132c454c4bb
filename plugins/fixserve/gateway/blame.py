"""Remembers the requests that may have crashed the server, and those refused for a while."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import LRUCache

FIRST_REFUSAL_SECONDS = 60
LONGEST_REFUSAL_SECONDS = 3600
_STRIKES = 2
_REMEMBERED = 10_000


@dataclass
class _Record:
    strikes: int = 0
    refused_for: float = 0
    refused_until: float = 0


class Blame:
    """Counts the crashes against each request, which is known by its fingerprint."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._records: LRUCache[bytes, _Record] = LRUCache(_REMEMBERED)

    def is_suspect(self, request: bytes) -> bool:
        return request in self._records

    def seconds_refused(self, request: bytes) -> float:
        known = self._records.get(request)
        return max(known.refused_until - self._clock(), 0) if known and known.refused_for else 0

    def note_crash(self, request: bytes, *, alone: bool, untouched: bool, advanced: bool) -> None:
        """Note a crash that a request was at work in.

        An `untouched` server had no other work since it started, so nothing else is the cause.
        A request that has `advanced` since the last crash did not cause that one.
        """
        known = self._records.setdefault(request, _Record())
        if advanced:
            known.strikes = 0
        if alone:
            known.strikes += 1
        if known.strikes >= _STRIKES and untouched:
            doubled = max(2 * known.refused_for, FIRST_REFUSAL_SECONDS)
            known.refused_for = min(doubled, LONGEST_REFUSAL_SECONDS)
            known.refused_until = self._clock() + known.refused_for

    def clear(self, request: bytes) -> None:
        self._records.pop(request, None)
