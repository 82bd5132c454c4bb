"""Adds up the prefill that the fixes have saved."""

from collections import Counter
from typing import Any

# In a shorter prefill, the time goes to all else but its tokens.
_TOKENS_WORTH_TIMING = 256


class Savings:
    """Counts saved tokens by their source, and knows how fast the server has read others."""

    def __init__(self) -> None:
        self._saved: Counter[str] = Counter()
        self._timed_tokens = 0
        self._timed_seconds = 0.0

    def add(self, source: str, tokens: int) -> None:
        """Count tokens that a request did not have to wait for."""
        self._saved[source] += tokens

    def note_prefill(self, tokens: int, seconds: float) -> None:
        """Take note of how long a request has waited for so many tokens."""
        if tokens >= _TOKENS_WORTH_TIMING and seconds > 0:
            self._timed_tokens += tokens
            self._timed_seconds += seconds

    def shown(self) -> dict[str, Any]:
        """Return the status's entry. Its seconds are None until a prefill has been timed."""
        tokens = self._saved.total()
        seconds = None
        if self._timed_tokens:
            seconds = round(tokens * self._timed_seconds / self._timed_tokens, 3)
        return {"tokens": tokens, "seconds": seconds, "by_source": dict(self._saved)}
