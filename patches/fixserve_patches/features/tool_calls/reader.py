"""Splits a reply into reasoning, text and calls, as its pieces come. It never guesses a call."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

from fixserve.protocol.events import Reasoning, Text, ToolCall
from fixserve_patches.features.tool_calls.bodies import Found
from fixserve_patches.features.tool_calls.cursor import Cursor, NoCallError, UnfinishedError
from fixserve_patches.features.tool_calls.frames import (
    NO_CLOSING,
    NO_OPENING,
    Parser,
    end_of_a_broken_call,
)
from fixserve_patches.features.tool_calls.prose import Prose
from fixserve_patches.features.tool_calls.syntax import Call

# Text that is held is read again from its start, but only so often that the time stays linear.
_READINGS, _FREE_READING = 8, 2**16
_SAME_LINE = re.compile(r"([ \t]*)(\S?)")


@dataclass(frozen=True)
class Tag:
    """What opens or closes the reasoning."""

    text: str


Piece = Text | Reasoning | ToolCall | Tag
Repaired = Callable[[str], object]


class Reader(Protocol):
    def feed(self, text: str) -> Iterable[Piece]: ...
    def finish(self, *, is_cut: bool) -> Iterable[Piece]: ...


def as_event(call: Call) -> ToolCall:
    return ToolCall(None, call.name, json.dumps(call.arguments, ensure_ascii=False), id=call.id)


class MarkupReader:
    """With no `parser` it finds only the reasoning. `repaired` hears of each slip.

    With `only_last`, no call counts that more text follows.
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
        marks = [*(parser.openings if parser else ()), "<", *(thinking or ())]
        self._firsts = {mark.lstrip()[0] for mark in marks}
        firsts = re.escape("".join(self._firsts))
        self._starts = re.compile(rf"[{firsts}]|^[ \t]*\S", re.M)
        self._held: list[str] = []
        self._size = self._spent = 0
        self.prose = Prose()

    @property
    def is_holding(self) -> bool:
        return self._size > 0

    def feed(self, text: str) -> Iterator[Piece]:
        self._held.append(text)
        self._size += len(text)
        if self._spent <= _READINGS * self._size + _FREE_READING:
            yield from self._read(is_whole=False, is_cut=False)

    def finish(self, *, is_cut: bool) -> Iterator[Piece]:
        return self._read(is_whole=True, is_cut=is_cut)

    def _read(self, *, is_whole: bool, is_cut: bool) -> Iterator[Piece]:
        text = "".join(self._held)
        cursor, said = Cursor(text, 0, len(text), is_whole, is_cut), 0
        closes = text.find(self._closes) if self._closes else -1
        try:
            while found := self._starts.search(text, cursor.place):
                cursor.place = start = found.end() - 1
                yield from self._say(text[said:start])
                said = start
                if self._is_reasoning and 0 <= closes < start:
                    closes = text.find(self._closes, start)
                if pieces := self._pieces_at(cursor, closes):
                    yield from pieces
                    said = cursor.place
                cursor.place = max(cursor.place, start + 1)
            yield from self._say(text[said:])
            said = len(text)
        except UnfinishedError:
            pass
        self._held, self._size = [text[said:]], len(text) - said
        self._spent = self._size + (0 if said else self._spent)

    def _say(self, text: str) -> Iterator[Piece]:
        if text:
            self.prose.add(text)
            yield Reasoning(text) if self._is_reasoning else Text(text)

    def _pieces_at(self, cursor: Cursor, closes: int) -> list[Piece]:
        """None, if text stands there. The cursor is then after what is sure to be text."""
        is_marked = cursor.text[cursor.place] in self._firsts
        if is_marked and self._is_reasoning and cursor.takes(self._closes):
            return [self._turn()]
        is_possible = is_marked or self.prose.is_line_blank
        if not is_possible or cursor.text[cursor.place] in "`~":
            return []
        is_shown = self.prose.shows_only()
        may_open = self._opens and self.prose.is_line_blank and not self._is_reasoning
        if may_open and not is_shown and cursor.takes(self._opens):
            return [self._turn()]
        # One that begins in a line of code may go on below it, and is passed over whole.
        if self._parser is None or self.prose.is_fenced:
            return []
        # A call that is only begun in the reasoning must not run on into the answer.
        is_closed = self._is_reasoning and closes >= 0
        own = replace(cursor, end=closes, is_whole=True, is_cut=True) if is_closed else cursor
        run = [] if is_shown and not is_marked else self._run_at(self._parser, own)
        run = [] if is_shown else run
        if run and self._is_reasoning:
            if is_closed:
                own = replace(cursor, place=closes + len(self._closes))
            if not own.is_at_the_end() or cursor.is_cut:
                cursor.place = closes if is_closed else own.place
                return []
            run[0].slips.append("a place inside the reasoning")
        cursor.place = own.end if run and self._is_reasoning else own.place
        for slip in (slip for found in run for slip in found.slips):
            self._repaired(f"a call with {slip}")
        calls = [as_event(call) for found in run for call in found.calls]
        if calls:
            self.prose = Prose()
            self.prose.is_blank = False
        return [self._turn(), *calls] if calls and self._is_reasoning else [*calls]

    def _turn(self) -> Tag:
        self._is_reasoning, self.prose = not self._is_reasoning, Prose()
        return Tag(self._opens if self._is_reasoning else self._closes)

    def _run_at(self, parser: Parser, cursor: Cursor) -> list[Found]:
        """A call that leaves any doubt counts only if nothing but calls follows it."""
        start, is_first = cursor.place, self.prose.is_blank and not self._is_reasoning
        may_be_bare = is_first and parser.family == "bare"
        try:
            run = [first := parser.read(cursor, may_be_bare=may_be_bare)]
        except NoCallError:
            cursor.place = end_of_a_broken_call(cursor, parser) if cursor.is_committed else start
            return []
        lacks_a_tag = first.family == "bare" or {NO_OPENING, NO_CLOSING} & {*first.slips}
        if not (lacks_a_tag or self._is_reasoning or self._only_last):
            return [] if self._goes_on_in_a_sentence(parser, cursor) else run
        while not cursor.is_at_the_end():
            end = cursor.place
            if self._is_reasoning:
                cursor.sees(self._closes)  # which waits, if that may be on its way
            try:
                cursor.takes(";")
                run.append(parser.read(cursor, may_be_bare=may_be_bare))
            except NoCallError:
                cursor.place = end
                return run if cursor.is_committed and not self._is_reasoning else []
        return run

    def _goes_on_in_a_sentence(self, parser: Parser, cursor: Cursor) -> bool:
        after = _SAME_LINE.match(cursor.text, cursor.place, cursor.end)
        assert after is not None
        if after.end() == cursor.end and not after[2]:
            cursor.wait()
        if not after[2] or after[2] in self._firsts:
            return False
        return bool(after[1]) or not (self.prose.is_line_blank and after[2].isalpha())
