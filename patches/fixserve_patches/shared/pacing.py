"""Sizes the steps of a prefill by the time that they take on this machine."""

_MOST_GROWTH = 4


class Pace:
    """Keeps `step` at as many tokens as take about `seconds`, and never below `smallest`."""

    def __init__(self, seconds: float, smallest: int) -> None:
        self._seconds = seconds
        self._smallest = smallest
        self.step = smallest

    def note(self, tokens: int, seconds: float) -> None:
        """Take note of a step that has read so many tokens in this time."""
        # A short rest of a prompt says little about a whole step, unless even that was too slow.
        if 2 * tokens < self.step and seconds < self._seconds:
            return
        fitting = int(tokens * self._seconds / max(seconds, 1e-6))
        self.step = max(min(fitting, _MOST_GROWTH * tokens), self._smallest)
