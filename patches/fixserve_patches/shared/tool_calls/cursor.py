"""A place in a reply that may still be growing."""

import re
from copy import copy
from dataclasses import dataclass, field
from typing import Any

_SPACE = re.compile(r"\s*")


class UnfinishedError(Exception):
    """The text so far cannot decide whether this is a call, so the reader must wait."""


class NoCallError(Exception):
    """The text is not a call, whatever follows."""


class AmbiguousError(NoCallError):
    """The text has calls, but their marks do not pair up. No other reader may guess at them."""


@dataclass(frozen=True)
class ParsedCall:
    """A tool call as it was read from a reply, with its arguments parsed."""

    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass
class Cursor:
    """Reads `text` from `place` up to `end`, after which nothing comes if the text `is_whole`.

    A reply that `is_cut` has reached a limit. Once a reader `is_committed`, the text was meant as
    a call, so if that fails, nothing inside it is one either. `read_in_vain` counts the characters
    that a reader has looked at beyond the call that was found in the end.

    `drafts` are the calls that have been begun, with as much of their arguments as is certain.
    A reader fills them in as it goes, so they outlast its errors.

    Any method raises UnfinishedError if its answer depends on text that is still to come.
    """

    text: str
    place: int
    end: int
    is_whole: bool
    is_cut: bool = False
    is_committed: bool = False
    read_in_vain: int = 0
    drafts: list[ParsedCall] = field(default_factory=list)

    def at(self, place: int) -> "Cursor":
        """Return another cursor in the same text, with which to look ahead or back."""
        other = copy(self)
        other.place = place
        return other

    def ahead(self) -> "Cursor":
        """Return another cursor at this place."""
        return self.at(self.place)

    def wait(self) -> None:
        """Raise UnfinishedError if more text may come. A reader calls this at the end."""
        if not self.is_whole:
            raise UnfinishedError

    def run_out(self) -> NoCallError:
        """Move to the end, and return the error for a call that the reply has left unfinished."""
        self.wait()
        self.place = self.end
        return NoCallError()

    def give_up(self) -> AmbiguousError:
        """Move to the end, and return the error for a reply whose rest can only be text."""
        self.run_out()
        self.is_committed = True
        return AmbiguousError()

    def begin(self, name: str, identifier: str = "") -> ParsedCall:
        """Commit to a call, and return it with no arguments yet."""
        self.is_committed = True
        self.drafts.append(ParsedCall(name, {}, identifier))
        return self.drafts[-1]

    def is_at_the_end(self) -> bool:
        """Return whether only whitespace is left."""
        if self._after_space() < self.end:
            return False
        self.wait()
        return True

    def sees(self, *marks: str) -> str:
        """Return the mark that comes next, after any whitespace, or an empty string."""
        start = self._after_space()
        for mark in marks:
            if self.text.startswith(mark, start, self.end):
                return mark
            if self.end - start < len(mark) and mark.startswith(self.text[start : self.end]):
                self.wait()
        return ""

    def takes(self, *marks: str) -> str:
        """Move past the mark that comes next and return it, or return an empty string."""
        if mark := self.sees(*marks):
            self.place = self._after_space() + len(mark)
        return mark

    def expect(self, *marks: str) -> str:
        """Move past the mark that comes next and return it, or raise NoCallError."""
        mark = self.takes(*marks)
        if not mark:
            raise NoCallError
        return mark

    def word(self, pattern: re.Pattern[str]) -> str:
        """Read a word after any whitespace. The pattern matches a run of its characters."""
        start = self._after_space()
        found = pattern.match(self.text, start, self.end)
        end = found.end() if found else start
        if end == self.end:  # the word may be incomplete
            raise self.run_out()
        if found is None:
            raise NoCallError
        self.place = found.end()
        return found[0]

    def until(self, pattern: re.Pattern[str]) -> str:
        """Move past the next match of a pattern, and return the text before that match."""
        found = pattern.search(self.text, self.place, self.end)
        if found is None:
            raise self.run_out()
        text = self.text[self.place : found.start()]
        self.place = found.end()
        return text

    def rest_of_line(self, length: int) -> str:
        """Return what follows on this line, up to `length` characters, without moving on."""
        text = self.text[self.place : min(self.place + length, self.end)]
        if len(text) < length and "\n" not in text:
            self.wait()
        return text.partition("\n")[0]

    def skip_space(self) -> None:
        """Move past any whitespace."""
        self.place = self._after_space()

    def _after_space(self) -> int:
        found = _SPACE.match(self.text, self.place, self.end)
        return found.end() if found else self.place
