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
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def take(self, text: str, *, last: bool = False) -> str:
        """Add the next piece of the reply, and return the text that is now safe to send."""
        if self.stopped:
            return ""
        text = self.held + text
        starts = [text.index(stop) for stop in self._stops if stop in text]
        if starts:
            self.stopped = True
            self.held = ""
            return text[: min(starts)]
        end = len(text) if last else possible_start(text, *self._stops)
        self.held = text[end:]
        return text[:end]
