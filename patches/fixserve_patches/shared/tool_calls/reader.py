"""Splits a reply into reasoning, text and calls, as its pieces come. It never guesses a call."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from fixserve.protocol.events import Reasoning, Text, ToolCall
from fixserve_patches.shared.tool_calls import examples
from fixserve_patches.shared.tool_calls.bodies import FUNCTION_TAG, FoundCalls
from fixserve_patches.shared.tool_calls.cursor import Cursor, NoCallError, UnfinishedError
from fixserve_patches.shared.tool_calls.frames import Parser, end_of_a_broken_call, lacks_a_tag
from fixserve_patches.shared.tool_calls.prose import Prose
from fixserve_patches.shared.tool_calls.syntax import ParsedCall

# Held text is read again from its start as it grows. So that the time stays linear, a reading is
# skipped once this many times its length has been read, beyond a free allowance.
_MAX_READINGS = 8
_FREE_CHARACTERS = 2**16


@dataclass(frozen=True)
class Tag:
    """A tag that opens or closes the reasoning."""

    text: str


Piece = Text | Reasoning | ToolCall | Tag
Repaired = Callable[[str], object]


class Reader(Protocol):
    """Splits one reply into pieces. A reply `is_cut` if a limit has ended it."""

    def feed(self, text: str) -> Iterable[Piece]: ...
    def finish(self, *, is_cut: bool) -> Iterable[Piece]: ...


def as_event(call: ParsedCall) -> ToolCall:
    return ToolCall(None, call.name, json.dumps(call.arguments, ensure_ascii=False), id=call.id)


def _pattern_of_starts(marks: Sequence[str]) -> re.Pattern[str]:
    """Match up to the first character of a mark, of one that may be on its way, or of a line."""
    marks = [mark.lstrip() for mark in marks]
    firsts = re.escape("".join(mark[0] for mark in marks))
    whole = "|".join(map(re.escape, marks))
    near_the_end = rf"(?s:.{{1,{max(map(len, marks))}}})\Z"
    return re.compile(rf"(?=[{firsts}])(?={whole}|{near_the_end}).|^[ \t]*\S", re.M)


class MarkupReader:
    """Reads a reply whose reasoning and calls are marked by tags.

    With no `parser` it finds only the reasoning. With `only_last`, a call counts only if no more
    text follows it. `repaired` is called with a description of each slip in a call.
    """

    def __init__(
        self,
        parser: Parser | None,
        thinking: tuple[str, str] | None = None,
        *,
        is_reasoning: bool = False,
        only_last: bool = False,
        repaired: Repaired = lambda slip: None,
    ) -> None:
        self._parser = parser
        self._opens, self._closes = thinking or ("", "")
        self._is_reasoning = is_reasoning
        self._only_last = only_last
        self._repaired = repaired
        marks = [*(parser.openings if parser else ()), FUNCTION_TAG, *(thinking or ())]
        self._first_characters = {mark.lstrip()[0] for mark in marks}
        self._starts = _pattern_of_starts(marks)
        self._held: list[str] = []
        self._held_length = 0
        self._characters_read = 0
        self._prose = Prose()
        # The fences that nothing in the rest of the reply closes.
        self._unclosed: set[str] = set()

    @property
    def is_holding(self) -> bool:
        return self._held_length > 0

    def feed(self, text: str) -> Iterator[Piece]:
        self._held.append(text)
        self._held_length += len(text)
        if self._characters_read <= _MAX_READINGS * self._held_length + _FREE_CHARACTERS:
            yield from self._read(is_whole=False, is_cut=False)

    def finish(self, *, is_cut: bool) -> Iterator[Piece]:
        return self._read(is_whole=True, is_cut=is_cut)

    def _read(self, *, is_whole: bool, is_cut: bool) -> Iterator[Piece]:
        text = "".join(self._held)
        cursor = Cursor(text, 0, len(text), is_whole, is_cut)
        emitted = 0
        # The place of the next tag that closes the reasoning, or -1.
        closes = text.find(self._closes) if self._closes else -1
        try:
            while found := self._starts.search(text, cursor.place):
                start = found.end() - 1
                cursor.place = start
                yield from self._plain_text(text[emitted:start])
                emitted = start
                if self._is_reasoning and 0 <= closes < start:
                    closes = text.find(self._closes, start)
                if pieces := self._pieces_at(cursor, closes):
                    yield from pieces
                    emitted = cursor.place
                cursor.place = max(cursor.place, start + 1)
            yield from self._plain_text(text[emitted:])
            emitted = len(text)
        except UnfinishedError:
            pass
        self._held = [text[emitted:]]
        self._held_length = len(text) - emitted
        if emitted:
            self._characters_read = 0
        self._characters_read += self._held_length

    def _plain_text(self, text: str) -> Iterator[Piece]:
        if text:
            self._prose.add(text)
            yield Reasoning(text) if self._is_reasoning else Text(text)

    def _pieces_at(self, cursor: Cursor, closes: int) -> list[Piece]:
        """Return the tag or the calls at the cursor, and move the cursor past them.

        If text stands there, return nothing. The cursor is then after what is sure to be text.
        """
        is_marked = cursor.text[cursor.place] in self._first_characters
        if is_marked and self._takes_a_tag(cursor):
            return [self._toggle_reasoning()]
        is_possible = is_marked or self._prose.is_line_blank
        if self._parser is None or not is_possible or cursor.text[cursor.place] in "`~":
            return []
        if self._prose.is_in_a_code_block:
            run = self._calls_in_a_code_block(self._parser, cursor)
        elif self._is_reasoning:
            run = self._calls_in_the_reasoning(self._parser, cursor, closes)
        else:
            run = self._calls_at(self._parser, cursor)
        if not run:
            return []
        pieces: list[Piece] = [self._toggle_reasoning()] if self._is_reasoning else []
        for found in run:
            for slip in found.slips:
                self._repaired(f"a call with {slip}")
            pieces += [as_event(call) for call in found.calls]
        self._prose = Prose()
        self._prose.is_blank = False
        return pieces

    def _takes_a_tag(self, cursor: Cursor) -> bool:
        """Move past the tag that opens or closes the reasoning, if it is at the cursor."""
        if self._is_reasoning:
            return bool(cursor.takes(self._closes))
        start = cursor.place
        if not (self._opens and cursor.takes(self._opens)):
            return False
        if examples.shows_a_tag(self._prose, cursor):
            cursor.place = start
            return False
        return True

    def _toggle_reasoning(self) -> Tag:
        self._is_reasoning = not self._is_reasoning
        self._prose = Prose()
        return Tag(self._opens if self._is_reasoning else self._closes)

    def _calls_in_a_code_block(self, parser: Parser, cursor: Cursor) -> list[FoundCalls]:
        """Return well-formed calls only if the model has forgotten to close the block."""
        if self._is_reasoning or self._only_last or not cursor.sees(*parser.openings):
            return []
        fence = self._prose.fence
        assert fence is not None
        if fence.marks not in self._unclosed:
            end = examples.end_of_the_code_block(fence, cursor)
            if end is not None or cursor.is_cut:
                cursor.place = cursor.end if end is None else end
                return []
            self._unclosed.add(fence.marks)
        run = self._calls_at(parser, cursor)
        return run if all(map(parser.is_the_models_own_way, run)) else []

    def _calls_in_the_reasoning(
        self, parser: Parser, cursor: Cursor, closes: int
    ) -> list[FoundCalls]:
        """Return calls only if the reply ends with them. Any others were drafts."""
        is_closed = closes >= 0
        # A call that is only begun in the reasoning must not run on into the answer.
        inside = replace(cursor, end=closes, is_whole=True, is_cut=True) if is_closed else cursor
        run = self._calls_at(parser, inside)
        cursor.place = inside.place
        cursor.read_in_vain = inside.read_in_vain
        if not run:
            return []
        after = replace(cursor, place=closes + len(self._closes)) if is_closed else cursor
        if not after.is_at_the_end() or cursor.is_cut:
            if is_closed:
                cursor.place = closes
            return []
        run[0].slips.append("a place inside the reasoning")
        cursor.place = cursor.end
        return run

    def _calls_at(self, parser: Parser, cursor: Cursor) -> list[FoundCalls]:
        """Return the calls at the cursor, unless they are only shown.

        A call that leaves any doubt counts only if nothing but calls follows it.
        """
        start = cursor.place
        is_first = self._prose.is_blank and not self._is_reasoning
        may_be_bare = is_first and parser.family == "bare"
        try:
            first = parser.read(cursor, may_be_bare=may_be_bare)
        except NoCallError:
            cursor.place = end_of_a_broken_call(cursor, parser) if cursor.is_committed else start
            return []
        run = [first]
        is_doubtful = first.family == "bare" or lacks_a_tag(first)
        must_be_last = is_doubtful or self._is_reasoning or self._only_last
        if must_be_last or examples.may_show_a_call(self._prose):
            is_last = self._extend(run, parser, cursor, may_be_bare=may_be_bare)
            if must_be_last and not is_last:
                return []
        return [] if examples.shows_a_call(self._prose, cursor) else run

    def _extend(
        self, run: list[FoundCalls], parser: Parser, cursor: Cursor, *, may_be_bare: bool
    ) -> bool:
        """Add the calls that follow at once, and return whether no prose comes after them."""
        while not cursor.is_at_the_end():
            end = cursor.place
            if self._is_reasoning:
                cursor.sees(self._closes)  # which waits, if that may be on its way
            try:
                cursor.takes(";")
                run.append(parser.read(cursor, may_be_bare=may_be_bare))
            except NoCallError:
                cursor.place = end
                return cursor.is_committed and not self._is_reasoning
        return True
