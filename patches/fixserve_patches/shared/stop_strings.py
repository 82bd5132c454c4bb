"""Finds marks in a text that comes in pieces."""

from collections.abc import Sequence


def possible_start(text: str, *marks: str) -> int:
    """Return the first index from which the text could grow into a mark, or else its length."""
    longest = max(map(len, marks), default=0)
    for index in range(max(len(text) - longest + 1, 0), len(text)):
        if any(mark.startswith(text[index:]) for mark in marks):
            return index
    return len(text)


class StopStringBuffer:
    """Holds back text that may be the start of a stop string, until it has `found` one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        """Return whether the reply has reached a stop string."""
        return self.found is not None

    def take(self, text: str, *, last: bool = False) -> str:
        """Add the next piece of the reply, and return the text that is now safe to send."""
        if self.stopped:
            return ""
        text = self.held + text
        self.found = min(
            (stop for stop in self._stops if stop in text), key=text.index, default=None
        )
        if self.found is not None:
            self.held = ""
            return text[: text.index(self.found)]
        end = len(text) if last else possible_start(text, *self._stops)
        self.held = text[end:]
        return text[:end]
