"""Judges whether reading or saving a state is quicker than computing it, by the times so far."""

from dataclasses import dataclass, field

# Nobody notices the saving of a state of this size.
SMALL_BYTES = 32 * 10**6
_FEWEST_TOKENS = 128
# Until a model has been timed, it is taken for a quick one.
_QUICK_SECONDS_PER_TOKEN = 1 / 2000
_UNNOTICED_SECONDS = 0.02
# A saved state may never be asked for, and has to be read if it is.
_FAR_CHEAPER = 5


@dataclass
class Speed:
    """The speed of recent transfers. It starts with one of a plain SSD to its credit."""

    _bytes: float = 50e6
    _seconds: float = 0.05

    def note(self, size: int, seconds: float) -> None:
        """Count a transfer."""
        self._bytes = 0.95 * self._bytes + size
        self._seconds = 0.95 * self._seconds + seconds

    def note_if_large(self, size: int, seconds: float) -> None:
        """Count a transfer, unless it is so small that its time is mostly overhead."""
        if size > SMALL_BYTES:
            self.note(size, seconds)

    def seconds_for(self, size: int) -> float:
        """Return how long a transfer of this size is expected to take."""
        return size * self._seconds / self._bytes


@dataclass
class ReadCost:
    """Estimates how quickly one model computes, and how quickly its states are read and written."""

    seconds_per_token: float | None = None
    reading: Speed = field(default_factory=Speed)
    writing: Speed = field(default_factory=Speed)

    def note_computed(self, tokens: int, seconds: float) -> None:
        """Count a prefill. The best time is kept, since others take in waiting or generating."""
        if tokens >= _FEWEST_TOKENS:
            self.seconds_per_token = min(seconds / tokens, self.seconds_per_token or seconds)

    def favours_reading(self, size: int, tokens: int, as_recorded: float | None) -> bool:
        """Return whether reading these bytes is quicker than computing these tokens.

        `as_recorded` is the time for a token, as the server that wrote the state measured it.
        """
        per_token = self.seconds_per_token or as_recorded or _QUICK_SECONDS_PER_TOKEN
        return self.reading.seconds_for(size) < max(tokens * per_token, _UNNOTICED_SECONDS)

    def favours_saving(self, size: int, tokens: int, speed: Speed | None = None) -> bool:
        """Return whether saving these bytes is far cheaper than computing these tokens again."""
        saving = (speed or self.writing).seconds_for(size)
        computing = tokens * (self.seconds_per_token or _QUICK_SECONDS_PER_TOKEN)
        return size <= SMALL_BYTES or _FAR_CHEAPER * saving <= computing
