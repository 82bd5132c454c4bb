"""Whether reading a state is quicker than computing it, from what both have taken so far."""

from dataclasses import dataclass

_FEWEST_TOKENS = 128
# Until a model has been timed, it is taken for a quick one.
_QUICK_SECONDS_PER_TOKEN = 1 / 2000
_UNNOTICED_SECONDS = 0.02


@dataclass
class Pace:
    """The disk starts with one read of a plain SSD to its credit."""

    seconds_per_token: float | None = None
    _bytes_read: float = 50e6
    _seconds_read: float = 0.05

    def note_computed(self, tokens: int, seconds: float) -> None:
        """The best time counts, since others take in waiting or generating."""
        if tokens >= _FEWEST_TOKENS:
            self.seconds_per_token = min(seconds / tokens, self.seconds_per_token or seconds)

    def note_read(self, size: int, seconds: float) -> None:
        self._bytes_read = 0.95 * self._bytes_read + size
        self._seconds_read = 0.95 * self._seconds_read + seconds

    def favours_reading(self, size: int, tokens: int, as_recorded: float | None) -> bool:
        """`as_recorded` is the time for a token, by the server that wrote the state."""
        per_token = self.seconds_per_token or as_recorded or _QUICK_SECONDS_PER_TOKEN
        reading = size * self._seconds_read / self._bytes_read
        return reading < max(tokens * per_token, _UNNOTICED_SECONDS)
