"""Reads JSON from a reply, also in Gemma's spelling and with the slips whose meaning is certain."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from fixserve_patches.shared.tool_calls.arguments import check_encodable
from fixserve_patches.shared.tool_calls.cursor import Cursor, NoCallError
from fixserve_patches.shared.tool_calls.forms import Form, start_of_unfinished
from fixserve_patches.shared.tool_calls.raw_values import Mark, end_of_value

QUOTE = '<|"|>'
# Takes a value, or more of the one that it was given before.
Put = Callable[[Any], None]

_STRINGS = {quote: re.compile(rf"[^{quote}\\]*(?:\\.[^{quote}\\]*)*", re.S) for quote in "\"'"}
_ESCAPE_OR_QUOTE = re.compile(r'\\u[0-9a-fA-F]{4}|\\.|"', re.S)
_VALID_ESCAPES = '"\\/bfnrt'
# Beside an escape that JSON lacks, these are more likely a pattern's or a path's than JSON's.
_NOT_MEANT_AS_JSON = re.compile(r"(?<!\\)\\[bf]|\b[A-Za-z]:\\[^\\]")
_CONTROL = re.compile(r"[\x00-\x1f]")
# So many characters at the end of a string that goes on may be a part of an escape.
_LONGEST_ESCAPE = 6
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"""[^\[\]{},:<"'\n]{1,256}""")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MAX_DEPTH = 200

_GEMMA_MARK = re.compile(rf"{re.escape(QUOTE)}(?P<may_end>(?=\s*[,:}}\]]))?")
_UNFINISHED_GEMMA_MARK = re.compile(Form(QUOTE).unfinished_source)
GEMMA_CALL = re.compile(r"call:[\w.:/-]+\{")


def parsed(text: str) -> Any:
    """Return the object or the list that is all of this text, or raise NoCallError."""
    cursor = Cursor(text, 0, len(text), is_whole=True)
    value = ObjectReader(cursor).read()
    if not cursor.is_at_the_end():
        raise NoCallError
    return value


def decoded(written: str) -> tuple[str, bool]:
    """Return what stands between a string's quotes as its value, and whether each escape is known.

    A backslash that begins no escape stays.
    """
    unknown: list[str] = []

    def as_json(found: re.Match[str]) -> str:
        mark = found[0]
        if mark in ('"', "\\'"):
            return '\\"' if mark == '"' else "'"
        if len(mark) > len("\\u") or mark[1] in _VALID_ESCAPES:
            return mark
        unknown.append(mark)
        return f"\\{mark}"

    try:
        return json.loads(f'"{written}"', strict=False), True
    except ValueError:
        return json.loads(f'"{_ESCAPE_OR_QUOTE.sub(as_json, written)}"', strict=False), not unknown


def decoded_start(written: str) -> str:
    """Return as much of the value of a string that goes on as cannot change."""
    return decoded(written.rstrip("\\"))[0][:-_LONGEST_ESCAPE]


class ObjectReader:
    """Reads one value at a cursor. `value` has as much of it as is certain, also after an error.

    `slips` tells what a strict parser would have refused. A bracket may be missing before one of
    the `closings`. `is_loose` says that the family itself writes bare keys and Python's literals.
    """

    def __init__(
        self, cursor: Cursor, closings: Sequence[str] = (), *, is_loose: bool = False
    ) -> None:
        self._cursor = cursor
        self._closings = closings
        self._is_loose = is_loose
        self.value: Any = None
        self.slips: list[str] = []

    def read(self) -> Any:
        """Return the whole value, or raise NoCallError."""
        self.read_into(partial(setattr, self, "value"))
        try:
            check_encodable(self.value)
        except ValueError:
            raise NoCallError from None
        return self.value

    def read_into(self, put: Put, depth: int = 0) -> None:
        """Give a value to `put` as soon as it begins, and fill it in."""
        if depth > _MAX_DEPTH:
            raise NoCallError
        mark = self._cursor.takes("{", "[", *_STRINGS, QUOTE)
        if mark == "{":
            self._object(put, depth)
        elif mark == "[":
            self._list(put, depth)
        elif mark:
            self._string(mark, put)
        else:
            put(self._word())

    def _slip(self, slip: str, *, is_a_spelling: bool = False) -> None:
        if slip not in self.slips and not (is_a_spelling and self._is_loose):
            self.slips.append(slip)

    def _object(self, put: Put, depth: int) -> None:
        members: dict[str, Any] = {}
        put(members)
        for _ in self._members_before("}"):
            key = self._key()
            self._expect(":")
            self.read_into(partial(members.__setitem__, key), depth + 1)

    def _list(self, put: Put, depth: int) -> None:
        items: list[Any] = []
        put(items)

        def put_item(index: int, item: Any) -> None:
            items[index:] = [item]

        for _ in self._members_before("]"):
            self.read_into(partial(put_item, len(items)), depth + 1)

    def _members_before(self, bracket: str) -> Iterator[None]:
        """Yield wherever a member is due, and then move past the bracket."""
        cursor = self._cursor
        if cursor.takes(bracket):
            return
        while True:
            yield
            if cursor.sees(*self._closings):
                self._slip("a missing bracket")
                return
            if self._expect(",", bracket) == bracket:
                return
            if cursor.takes(bracket):
                self._slip("a comma before a bracket")
                return

    def _expect(self, *marks: str) -> str:
        if self._cursor.is_at_the_end():
            raise self._cursor.run_out()
        return self._cursor.expect(*marks)

    def _key(self) -> str:
        keys: list[str] = []
        if quote := self._cursor.takes(*_STRINGS, QUOTE):
            self._string(quote, keys.append)
            return keys[-1]
        self._slip("a key without quotes", is_a_spelling=True)
        return self._cursor.word(_BARE_KEY).strip()

    def _word(self) -> Any:
        word = self._cursor.word(_WORD)
        if word in _PYTHON_WORDS:
            self._slip("one of Python's words", is_a_spelling=True)
        try:
            value = json.loads(_PYTHON_WORDS.get(word, word))
            check_encodable(value)
        except ValueError:
            raise NoCallError from None
        return value

    def _string(self, quote: str, put: Put) -> None:
        if quote == QUOTE:
            self._gemma_string(put)
            return
        cursor = self._cursor
        found = _STRINGS[quote].match(cursor.text, cursor.place, cursor.end)
        assert found is not None
        written = found[0]
        if not cursor.text.startswith(quote, found.end(), cursor.end):
            put(decoded_start(written))
            raise cursor.run_out()
        cursor.place = found.end() + len(quote)
        text, are_escapes_known = decoded(written)
        if not are_escapes_known:
            if _NOT_MEANT_AS_JSON.search(written):
                raise NoCallError
            self._slip("an unknown escape")
        if quote == "'":
            self._slip("single quotes", is_a_spelling=True)
        if _CONTROL.search(written):
            self._slip("a raw newline in a string")
        put(text)

    def _gemma_string(self, put: Put) -> None:
        """Read a string with nothing escaped, which has the same mark at both ends."""
        cursor = self._cursor
        start = cursor.place

        def note_certain(end: int) -> None:
            put(cursor.text[start : min(end, start_of_unfinished(_UNFINISHED_GEMMA_MARK, cursor))])

        mark = end_of_value(cursor, self._gemma_marks(), GEMMA_CALL, note_certain).mark
        cursor.place = mark.after
        put(cursor.text[start : mark.start])

    def _gemma_marks(self) -> Iterator[Mark]:
        cursor = self._cursor
        is_inside = False
        for found in _GEMMA_MARK.finditer(cursor.text, cursor.place, cursor.end):
            may_end = found["may_end"] is not None
            is_inside = not (is_inside or may_end)
            yield Mark(found.start(), found.end(), opens=is_inside, may_end=may_end)
