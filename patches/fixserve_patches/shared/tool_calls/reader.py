"""Splits a reply into reasoning, text and calls, as its pieces come. It never guesses a call."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from fixserve.protocol.events import Reasoning, Text, ToolCall
from fixserve_patches.shared.tool_calls import examples
from fixserve_patches.shared.tool_calls.bodies import FUNCTION_TAG, FoundCalls
from fixserve_patches.shared.tool_calls.cursor import (
    AmbiguousError,
    Cursor,
    NoCallError,
    UnfinishedError,
)
from fixserve_patches.shared.tool_calls.frames import Parser, end_of_a_broken_call, lacks_a_tag
from fixserve_patches.shared.tool_calls.prose import Prose
from fixserve_patches.shared.tool_calls.stray_marks import StrayMarks
from fixserve_patches.shared.tool_calls.streaming import CallStream, ReadingBudget


@dataclass(frozen=True)
class Tag:
    """A tag that opens or closes the reasoning."""

    text: str


@dataclass(frozen=True)
class Wrapper(Tag):
    """Markup that changes nothing, such as a mark around an answer."""


@dataclass(frozen=True)
class BrokenCall(Text):
    """Text that the model has meant as a call, and that a grammar would have kept to one."""


Piece = Text | Reasoning | ToolCall | Tag
Repaired = Callable[[str], object]


class Reader(Protocol):
    """Splits one reply into pieces. A reply `is_cut` if a limit has ended it."""

    def feed(self, text: str) -> Iterable[Piece]: ...
    def finish(self, *, is_cut: bool) -> Iterable[Piece]: ...


def _pattern_of_starts(marks: Sequence[str]) -> re.Pattern[str]:
    """Match up to the first character of a mark, of one that may be on its way, or of a line."""
    marks = [mark.lstrip() for mark in marks if mark.strip()]
    firsts = re.escape("".join(mark[0] for mark in marks))
    whole = "|".join(map(re.escape, marks))
    near_the_end = rf"(?s:.{{1,{max(map(len, marks))}}})\Z"
    return re.compile(rf"(?=[{firsts}])(?={whole}|{near_the_end}).|^[ \t]*\S", re.M)


class MarkupReader:
    """Reads a reply whose reasoning and calls are marked by tags.

    With no `parser` it finds only the reasoning. `wrappers` are marks that only frame an answer,
    and `begun` is the start of a mark with which the prompt ends. With `only_last`, a call counts
    only if no more text follows it. If it `streams`, a long call comes in pieces. `repaired` is
    called with a description of each slip in a call.
    """

    def __init__(
        self,
        parser: Parser | None,
        thinking: tuple[str, str] | None = None,
        *,
        wrappers: Sequence[str] = (),
        begun: str = "",
        is_reasoning: bool = False,
        only_last: bool = False,
        streams: bool = False,
        repaired: Repaired = lambda slip: None,
    ) -> None:
        self._parser = parser
        self._opens, self._closes = thinking or ("", "")
        self._wrappers = sorted(wrappers, key=len, reverse=True)
        self._begun = begun
        self._is_reasoning = is_reasoning
        self._only_last = only_last
        self._streams = streams
        self._repaired = repaired
        marks = [*(parser.openings if parser else ()), FUNCTION_TAG, *(thinking or ()), *wrappers]
        self._first_characters = {mark.lstrip()[0] for mark in marks}
        self._starts = _pattern_of_starts(marks)
        self._held = [begun]
        self._held_length = len(begun)
        self._budget = ReadingBudget()
        self._calls = CallStream(parser.tools if parser else {})
        self._stray_marks = StrayMarks()
        self._prose = Prose()
        # The fences that nothing in the rest of the reply closes.
        self._unclosed: set[str] = set()

    @property
    def is_holding(self) -> bool:
        return self._held_length > 0

    def feed(self, text: str) -> Iterator[Piece]:
        self._held.append(text)
        self._held_length += len(text)
        length = self._held_length
        if self._budget.allows(length):
            pieces = list(self._read(is_whole=False, is_cut=False))
            self._budget.note_reading(self._held_length, has_moved_on=self._held_length < length)
            yield from pieces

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
                cursor.drafts.clear()
                if pieces := self._pieces_at(cursor, closes):
                    yield from pieces
                    emitted = cursor.place
                    self._begun = ""
                cursor.place = max(cursor.place, start + 1)
            yield from self._plain_text(text[emitted:])
            emitted = len(text)
        except UnfinishedError:
            if cursor.drafts and self._is_sure_of_a_call(cursor.at(emitted)):
                yield from self._calls.progress(cursor.drafts)
        self._held = [text[emitted:]]
        self._held_length = len(text) - emitted

    def _plain_text(self, text: str, kind: type[Text] = Text) -> Iterator[Piece]:
        of_the_prompt = self._begun[: len(text)]
        self._begun = self._begun.removeprefix(of_the_prompt)
        text = text.removeprefix(of_the_prompt)
        if text.strip():
            self._calls.abandon()
        if text:
            self._prose.add(text)
            yield Reasoning(text) if self._is_reasoning else kind(text)

    def _is_sure_of_a_call(self, cursor: Cursor) -> bool:
        """Return whether a call that begins at the cursor may be streamed."""
        assert self._parser is not None
        if not self._streams or self._is_reasoning or self._only_last:
            return False
        is_opened = self._parser.sees_an_opening(cursor) or self._may_be_bare(self._parser)
        return is_opened and examples.is_a_place_for_calls(self._prose)

    def _may_be_bare(self, parser: Parser) -> bool:
        return parser.family == "bare" and self._prose.is_blank and not self._is_reasoning

    def _pieces_at(self, cursor: Cursor, closes: int) -> list[Piece]:
        """Return the tag or the calls at the cursor, and move the cursor past them.

        If text stands there, return nothing. The cursor is then after what is sure to be text.
        """
        start = cursor.place
        is_marked = cursor.text[start] in self._first_characters
        if is_marked and self._takes_a_tag(cursor):
            return [self._toggle_reasoning()]
        is_possible = (is_marked or self._prose.is_line_blank) and cursor.text[start] not in "`~"
        pieces = self._call_pieces_at(cursor, closes) if is_possible else []
        if pieces or not is_marked or cursor.place != start:
            return pieces
        mark = self._take_a_wrapper(cursor)
        if not mark:
            return []
        self._prose = Prose()
        if self._is_reasoning:
            return [self._toggle_reasoning()]
        return [Tag(mark) if mark == self._closes else Wrapper(mark)]

    def _call_pieces_at(self, cursor: Cursor, closes: int) -> list[Piece]:
        parser = self._parser
        if parser is None:
            return []
        start = cursor.place
        if self._prose.is_in_a_code_block:
            run = self._calls_in_a_code_block(parser, cursor)
        elif self._is_reasoning:
            run = self._calls_in_the_reasoning(parser, cursor, closes)
        else:
            try:
                run = self._calls_at(parser, cursor)
            except NoCallError as error:
                return self._broken_call(parser, cursor, start, error)
        if not run:
            return []
        pieces: list[Piece] = [self._toggle_reasoning()] if self._is_reasoning else []
        for found in run:
            for slip in found.slips:
                self._repaired(f"a call with {slip}")
            pieces += [piece for call in found.calls for piece in self._calls.whole(call)]
        self._prose = Prose()
        self._prose.is_blank = False
        return pieces or [Wrapper("")]  # the client may have all of these calls already

    def _broken_call(
        self, parser: Parser, cursor: Cursor, start: int, error: NoCallError
    ) -> list[Piece]:
        """Return what stands for a call that could not be read, or nothing if it is plain text."""
        has_run_out = cursor.place == cursor.end and not isinstance(error, AmbiguousError)
        if self._calls.has_begun and has_run_out:  # the client has its text as arguments
            return [*self._calls.progress(cursor.drafts), Wrapper("")]
        end = _end_of_a_failed_call(parser, cursor, start)
        opening = cursor.at(start)
        is_opened = parser.sees_an_opening(opening) and examples.is_a_place_for_calls(self._prose)
        if is_opened and not cursor.is_committed:
            opening.takes(*parser.openings)
            end = start if examples.names_a_tag(self._prose, opening) else opening.place
        cursor.place = end
        if not is_opened or isinstance(error, AmbiguousError) or (cursor.is_cut and has_run_out):
            return []
        return list(self._plain_text(cursor.text[start:end], BrokenCall))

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

    def _take_a_wrapper(self, cursor: Cursor) -> str:
        """Move past a mark that means nothing here and return it, unless it is between backticks.

        The tag that closes a thought is one where it ends other messages too, where it is a
        control token of its own kind, and at the start of a reply without a thought.
        """
        marks = self._wrappers
        is_stray = marks or self._prose.is_blank or not self._closes.startswith(("</", "["))
        if self._closes and is_stray:
            marks = [self._closes, *marks]
        after = cursor.ahead()
        mark = after.takes(*marks)
        if not mark or (self._prose.line.endswith("`") and after.sees("`")):
            return ""
        if self._wrappers and after.sees(*marks, self._opens or mark):
            after.skip_space()  # which is a part of the markup
        cursor.place = after.place
        return mark

    def _toggle_reasoning(self) -> Tag:
        self._is_reasoning = not self._is_reasoning
        self._prose = Prose()
        return Tag(self._opens if self._is_reasoning else self._closes)

    def _calls_in_a_code_block(self, parser: Parser, cursor: Cursor) -> list[FoundCalls]:
        """Return well-formed calls only if the model has forgotten to close the block."""
        if self._is_reasoning or self._only_last or not parser.sees_an_opening(cursor):
            return []
        fence = self._prose.fence
        assert fence is not None
        if fence.marks not in self._unclosed:
            end = examples.end_of_the_code_block(fence, cursor)
            if end is not None or cursor.is_cut:
                cursor.place = cursor.end if end is None else end
                return []
            self._unclosed.add(fence.marks)
        run = self._calls_or_text_at(parser, cursor)
        return run if all(map(parser.is_the_models_own_way, run)) else []

    def _calls_in_the_reasoning(
        self, parser: Parser, cursor: Cursor, closes: int
    ) -> list[FoundCalls]:
        """Return calls only if the reply ends with them. Any others were drafts."""
        is_closed = closes >= 0
        # A call that is only begun in the reasoning must not run on into the answer.
        inside = replace(cursor, end=closes, is_whole=True, is_cut=True) if is_closed else cursor
        run = self._calls_or_text_at(parser, inside)
        cursor.place = inside.place
        cursor.read_in_vain = inside.read_in_vain
        if not run:
            return []
        after = cursor.at(closes + len(self._closes)) if is_closed else cursor
        if not after.is_at_the_end() or cursor.is_cut:
            if is_closed:
                cursor.place = closes
            return []
        run[0].slips.append("a place inside the reasoning")
        cursor.place = cursor.end
        return run

    def _calls_or_text_at(self, parser: Parser, cursor: Cursor) -> list[FoundCalls]:
        start = cursor.place
        try:
            return self._calls_at(parser, cursor)
        except NoCallError:
            cursor.place = _end_of_a_failed_call(parser, cursor, start)
            return []

    def _calls_at(self, parser: Parser, cursor: Cursor) -> list[FoundCalls]:
        """Return the calls at the cursor, unless they are only shown. Raise NoCallError for none.

        A call that leaves any doubt counts only if nothing but calls follows it.
        """
        start = cursor.place
        may_be_bare = self._may_be_bare(parser)
        first = parser.read(cursor, may_be_bare=may_be_bare)
        if (first.loose_end or first.raw_frame) and not cursor.is_whole:
            # The calls that follow may be streamed, while this one waits for the reply's end.
            self._extend([], parser, cursor.ahead(), may_be_bare=False)
        first = self._stray_marks.settled(first, parser, cursor, start)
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


def _end_of_a_failed_call(parser: Parser, cursor: Cursor, start: int) -> int:
    """Return the place up to which the reply is text, after a call at `start` has failed."""
    return end_of_a_broken_call(cursor, parser) if cursor.is_committed else start
