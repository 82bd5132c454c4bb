"""A place in a reply that may still be growing."""

import re
from dataclasses import dataclass

_SPACE = re.compile(r"\s*")


class UnfinishedError(Exception):
    """Only more text can tell."""


class NoCallError(Exception):
    """The text is no call, whatever follows."""


@dataclass
class Cursor:
    """It reads up to `end`, after which nothing comes if the text `is_whole`.

    A reply that `is_cut` has reached a limit. Once a reader `is_committed`, the text was meant as
    a call, so if that fails, nothing inside it is one either. `read_in_vain` counts the characters
    that a reader has looked at beyond the call that was found in the end.
    """

    text: str
    place: int
    end: int
    is_whole: bool
    is_cut: bool = False
    is_committed: bool = False
    read_in_vain: int = 0

    def wait(self) -> None:
        """For a reader that has come to the end."""
        if not self.is_whole:
            raise UnfinishedError

    def run_out(self) -> NoCallError:
        self.wait()
        self.place = self.end
        return NoCallError()

    def is_at_the_end(self) -> bool:
        """But for space."""
        if self._after_space() < self.end:
            return False
        self.wait()
        return True

    def sees(self, *marks: str) -> str:
        """The one of them that comes next, after any space."""
        start = self._after_space()
        for mark in marks:
            if self.text.startswith(mark, start, self.end):
                return mark
            if self.end - start < len(mark) and mark.startswith(self.text[start : self.end]):
                self.wait()
        return ""

    def takes(self, *marks: str) -> str:
        if mark := self.sees(*marks):
            self.place = self._after_space() + len(mark)
        return mark

    def expect(self, *marks: str) -> str:
        if not (mark := self.takes(*marks)):
            raise NoCallError
        return mark

    def word(self, pattern: re.Pattern[str]) -> str:
        """The pattern takes any run of some characters."""
        found = pattern.match(self.text, start := self._after_space(), self.end)
        if (found.end() if found else start) == self.end:
            raise self.run_out()
        if found is None:
            raise NoCallError
        self.place = found.end()
        return found[0]

    def until(self, pattern: re.Pattern[str]) -> str:
        """The text before the next match. The place is then after it."""
        if not (found := pattern.search(self.text, self.place, self.end)):
            raise self.run_out()
        text, self.place = self.text[self.place : found.start()], found.end()
        return text

    def rest_of_line(self, length: int) -> str:
        """Return what follows on this line, up to `length` characters, without moving on."""
        text = self.text[self.place : min(self.place + length, self.end)]
        if len(text) < length and "\n" not in text:
            self.wait()
        return text.partition("\n")[0]

    def _after_space(self) -> int:
        found = _SPACE.match(self.text, self.place, self.end)
        return found.end() if found else self.place
