"""Finds marks in a text that comes in pieces."""

from collections.abc import Sequence


def possible_start(text: str, *marks: str) -> int:
    """The place from which the end of the text may be the start of a mark."""
    longest = max(map(len, marks), default=0)
    places = range(max(len(text) - longest + 1, 0), len(text))
    return next((n for n in places if any(m.startswith(text[n:]) for m in marks)), len(text))


class StopStringBuffer:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def take(self, text: str, *, last: bool = False) -> str:
        if self.stopped:
            return ""
        text = self.held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self.held = True, ""
            return text[: min(found)]
        end = len(text) if last else possible_start(text, *self._stops)
        self.held = text[end:]
        return text[:end]
