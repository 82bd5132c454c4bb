"""Matches the fixed text of a call's markup, with any spacing, in a reply that may be growing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fixserve_patches.shared.tool_calls.cursor import Cursor

# These stand in a form's text for what changes from call to call.
NAME = "\0name\0"
KEY = "\0key\0"
TYPE = "\0type\0"
ID = "\0id\0"
_SLOTS = {
    NAME: r"[\w.:/-]{1,256}?",
    KEY: r"[^<>\n/][^<>\n]{0,255}?",
    TYPE: r"[^<>\n]{1,256}?",
    ID: r"[^\s<\[]{0,256}?",
}
_END_OF_A_NAME = r"(?![\w.:/-])"
TAG = re.compile(r"<[^<>\s=\0]+>|\[/?[A-Z_][A-Z_ ]*\]")
_PIECE = re.compile(rf"{'|'.join(_SLOTS)}|{TAG.pattern}|\s+|\w+|.", re.S)
# A mark that is still being written begins no earlier than this before the end of the text.
_LONGEST_MARK = 600


def pieces(text: str) -> list[str]:
    """Split a text into slots, tags, words, runs of whitespace and single other characters."""
    return _PIECE.findall(text)


def visible_pieces(text: str) -> list[str]:
    return [piece for piece in pieces(text) if not piece.isspace()]


def _or_the_end(literal: str) -> str:
    """Return a pattern for a literal, or for as much of it as there is when the text ends."""
    return "".join(rf"(?:{re.escape(character)}|\Z)" for character in literal)


@dataclass(frozen=True)
class Form:
    """A piece of markup. Its `text` may have the slots above, and a number in it matches any."""

    text: str

    @cached_property
    def source(self) -> str:
        """The pattern of the whole form. It captures nothing, so it can be a part of others."""
        return r"\s*".join(self._patterns(captures=False))

    @cached_property
    def unfinished_source(self) -> str:
        """The pattern of any start of the form at the end of a text, up to all of it."""
        parts = []
        for piece, whole in zip(self._pieces, self._patterns(captures=False), strict=True):
            is_literal = piece not in _SLOTS and not piece.isdigit()
            parts.append(_or_the_end(piece) if is_literal else rf"(?:{whole}|\Z)")
        return r"\s*".join([*parts, r"\Z"])

    @property
    def opening(self) -> str:
        """The form's first tag or word, before any slot."""
        fixed = self.text.partition("\0")[0].strip()
        tag = TAG.match(fixed)
        return tag[0] if tag else re.split(r"\s", fixed)[0]

    def take(self, cursor: Cursor) -> dict[str, str] | None:
        """Move past the form and return its slots by name, or return None if it is not next."""
        found = self._next_at(cursor)
        if found is None:
            return None
        cursor.place = found.end()
        return {name: value.strip() for name, value in found.groupdict().items()}

    def is_next(self, cursor: Cursor) -> bool:
        return self._next_at(cursor) is not None

    def _next_at(self, cursor: Cursor) -> re.Match[str] | None:
        if not cursor.is_whole and self._unfinished.match(cursor.text, cursor.place, cursor.end):
            cursor.wait()
        return self._whole.match(cursor.text, cursor.place, cursor.end)

    @cached_property
    def _pieces(self) -> list[str]:
        return visible_pieces(self.text)

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        return re.compile("".join(rf"\s*{each}" for each in self._patterns(captures=True)))

    @cached_property
    def _unfinished(self) -> re.Pattern[str]:
        return re.compile(rf"\s*{self.unfinished_source}")

    def _patterns(self, *, captures: bool) -> Iterator[str]:
        for place, piece in enumerate(self._pieces):
            if piece not in _SLOTS:
                yield r"\d+" if piece.isdigit() else re.escape(piece)
                continue
            is_captured = captures and self._pieces.index(piece) == place
            group = f"?P<{piece.strip(chr(0))}>" if is_captured else "?:"
            is_last = place == len(self._pieces) - 1
            yield f"({group}{_SLOTS[piece]}){_END_OF_A_NAME if is_last else ''}"


@dataclass(frozen=True)
class Closing:
    """Markup of which a model may leave out any tag. The end of its turn also cuts off some."""

    text: str

    def skip(self, cursor: Cursor) -> None:
        """Move past as much of it as is there."""
        if self._unfinished.fullmatch(cursor.text, cursor.place, cursor.end):
            cursor.wait()
            cursor.place = cursor.end
        elif found := self._whole.match(cursor.text, cursor.place, cursor.end):
            cursor.place = found.end()

    @cached_property
    def _parts(self) -> list[str]:
        """The text in parts that each have a tag, if it has any. A word alone is no mark."""
        return re.findall(rf"\S*?(?:{TAG.pattern})[^\s<\]]*|\S+", self.text)

    @cached_property
    def _whole(self) -> re.Pattern[str]:
        return re.compile("".join(rf"(?:\s*{re.escape(part)})?" for part in self._parts))

    @cached_property
    def _unfinished(self) -> re.Pattern[str]:
        return re.compile("".join(rf"(?:\s*{_or_the_end(part)})?" for part in self._parts))


def start_of_unfinished(marks: re.Pattern[str], cursor: Cursor) -> int:
    """Return where one of these unfinished marks begins after the cursor, or the text's end."""
    found = marks.search(cursor.text, max(cursor.place, cursor.end - _LONGEST_MARK), cursor.end)
    return found.start() if found else cursor.end
