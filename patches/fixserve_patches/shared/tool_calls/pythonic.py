"""Reads calls that are written as Python's: `[name(key="text"), other(count=2)]`.

The templates of this family put a string between quotes with nothing escaped, and its models write
strings both in that way and with escapes.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from fixserve.protocol.paths import at
from fixserve_patches.shared.tool_calls.arguments import retyped
from fixserve_patches.shared.tool_calls.bodies import FoundCalls
from fixserve_patches.shared.tool_calls.cursor import Cursor, NoCallError, ParsedCall
from fixserve_patches.shared.tool_calls.forms import NAME, Form
from fixserve_patches.shared.tool_calls.objects import ObjectReader, decoded, decoded_start
from fixserve_patches.shared.tool_calls.options import Schemas
from fixserve_patches.shared.tool_calls.raw_values import RawFrame
from fixserve_patches.shared.tool_calls.syntax import LEARNT

OPENING = "<|tool_call_start|>"
CLOSING = "<|tool_call_end|>"
_HEAD = Form(f"{OPENING}[{NAME}(")
_NEXT_HEAD = Form(f",{NAME}(")
_KEY = Form(f"{NAME}=")
_NEXT_KEY = Form(f",{NAME}=")
_NEXT_CALL = Form(f"),{NAME}(")
_LAST = Form(f")]{CLOSING}")
_QUOTES = ("'", '"')
# Whether a string has escapes is told from so much of its start, since its rest is streamed.
_TELLING_START = 512
_WINDOWS_PATH = re.compile(r"[A-Za-z]:\\[^\\]")
_APOSTROPHE = re.compile(r"(?<=\w)'(?=\w)")


@dataclass(frozen=True)
class Pythonic:
    """The syntax of a list of such calls between two tags."""

    openings = (OPENING,)
    last_tag = CLOSING

    def is_next(self, cursor: Cursor) -> bool:
        return _HEAD.is_next(cursor)

    def read(self, cursor: Cursor, tools: Schemas, loose_end: object) -> FoundCalls:
        """Return the calls at the cursor, or raise NoCallError."""
        calls: list[ParsedCall] = []
        head = _HEAD.take(cursor)
        while head:
            call = cursor.begin(head["name"])
            _Arguments(cursor, call, tools).read()
            calls.append(ParsedCall(call.name, retyped(call.arguments, tools.get(call.name))))
            head = _NEXT_HEAD.take(cursor)
        if not calls:
            raise NoCallError
        cursor.takes(",")
        cursor.expect("]")
        if not (cursor.takes(CLOSING) or cursor.is_at_the_end()):
            raise NoCallError
        return FoundCalls(LEARNT, calls, raw_frame=RawFrame(OPENING, CLOSING))


@dataclass(frozen=True)
class _Arguments:
    """Reads the arguments of one call, up to its closing parenthesis."""

    cursor: Cursor
    call: ParsedCall
    tools: Schemas

    def read(self) -> None:
        cursor = self.cursor
        while not cursor.takes(")"):
            slots = _KEY.take(cursor)
            if slots is None:
                raise NoCallError
            if quote := cursor.takes(*_QUOTES):
                self._read_string(slots["name"], quote)
            else:
                put = partial(self.call.arguments.__setitem__, slots["name"])
                ObjectReader(cursor, is_loose=True).read_into(put)
            if not (cursor.takes(",") or cursor.sees(")")):
                raise NoCallError

    def _read_string(self, key: str, quote: str) -> None:
        cursor = self.cursor
        start = cursor.place
        # The text up to here is sure to be a part of the string.
        certain = start
        has_ended = False
        inner_quotes = 0
        try:
            for certain in self._places_of(quote):
                after = cursor.at(certain + 1)
                is_escaped = _ends_with_a_backslash(cursor.text, certain)
                is_paired = inner_quotes % 2 == 0
                has_ended = self._ends_before(after, key, is_escaped, is_paired)
                if has_ended:
                    cursor.place = certain + 1
                    return
                if not (is_escaped or _APOSTROPHE.match(cursor.text, certain)):
                    inner_quotes += 1
            certain = cursor.end
            raise cursor.give_up() if OPENING in cursor.text[start:] else cursor.run_out()
        finally:
            written = cursor.text[start:certain]
            self.call.arguments[key] = _value_of(written, quote, is_whole=has_ended)

    def _places_of(self, quote: str) -> Iterator[int]:
        """Yield the place of each such quote, but for those in a call that the string shows."""
        cursor = self.cursor
        marks = re.compile(f"{quote}|(?P<call>{_HEAD.source})|{re.escape(CLOSING)}")
        depth = 0
        for found in marks.finditer(cursor.text, cursor.place, cursor.end):
            if found["call"]:
                depth += 1
            elif found[0] == CLOSING:
                depth = max(depth - 1, 0)
            elif depth == 0:
                yield found.start()

    def _ends_before(self, after: Cursor, key: str, is_escaped: bool, is_paired: bool) -> bool:
        """Return whether the string ends with the quote that has this text after it."""
        if _LAST.is_next(after):
            return True
        if slots := _NEXT_KEY.take(after):
            # In a string with escapes, the next quote would have one too.
            if is_escaped and not after.sees(*_QUOTES):
                return False
            other = slots["name"]
            required = at(self.tools, (self.call.name, "required"))
            is_awaited = isinstance(required, list) and other in required
            return other not in (key, *self.call.arguments) and (is_paired or is_awaited)
        if is_escaped:
            return False
        if slots := _NEXT_CALL.take(after):
            return is_paired and slots["name"] in self.tools
        after.takes(",")
        if not (after.takes(")") and after.takes("]")):
            return False
        return bool(after.sees(CLOSING)) or (after.is_at_the_end() and not self.cursor.is_cut)


def _ends_with_a_backslash(text: str, end: int) -> bool:
    """Return whether an odd number of backslashes stands before this place."""
    start = end
    while text.endswith("\\", 0, start):
        start -= 1
    return (end - start) % 2 == 1


def _value_of(written: str, quote: str, *, is_whole: bool) -> Any:
    """Return a string's value, or as much of it as is certain."""
    start = written[:_TELLING_START]
    unescaped = re.sub(r"\\.", "", start, flags=re.S)
    if "\n" in start or quote in unescaped or _WINDOWS_PATH.match(start):
        return written
    if not is_whole:
        is_told = len(written) > _TELLING_START
        return decoded_start(written) if is_told else written.partition("\\")[0]
    if _ends_with_a_backslash(written, len(written)):
        return written
    return decoded(written)[0]
