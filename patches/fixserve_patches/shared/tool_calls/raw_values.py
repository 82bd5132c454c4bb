"""Finds the end of a value that stands between marks with nothing escaped.

Such a value may itself show markup, as a file about tool calls does. So marks count in pairs.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fixserve_patches.shared.tool_calls.cursor import Cursor


class Mark(NamedTuple):
    """A mark that `opens` a value or closes one. The value that is read `may_end` here.

    `start` is where that value would end, and `after` is where the reader would go on.
    """

    start: int
    after: int
    opens: bool
    may_end: bool


class End(NamedTuple):
    """The mark that ends a value. Unless it `is_paired`, the value has a mark without a partner."""

    mark: Mark
    is_paired: bool


class RawFrame(NamedTuple):
    """The tags around calls whose strings escape nothing. A string has its `quote` twice."""

    opening: str
    closing: str
    quote: str = ""

    def has_stray_marks(self, cursor: Cursor) -> bool:
        """Return whether the rest of the text ends a string and a call that it has not begun."""
        rest = cursor.text[cursor.place : cursor.end]
        ends_a_string = not self.quote or rest.count(self.quote) % 2 == 1
        return ends_a_string and rest.count(self.closing) > rest.count(self.opening)


def end_of_value(
    cursor: Cursor,
    marks: Iterable[Mark],
    inner_call: re.Pattern[str],
    note_certain: Callable[[int], None],
) -> End:
    """Return the end of the value at the cursor. `inner_call` matches the start of a call.

    Before it waits or fails, it tells `note_certain` up to where the text is sure to be the value.
    """
    depth = 0
    first: Mark | None = None
    for mark in marks:
        if mark.may_end and not mark.opens and depth == 0:
            return End(mark, is_paired=True)
        if mark.may_end and first is None:
            first = mark
        depth += 1 if mark.opens else -1
    if first is None or inner_call.search(cursor.text, cursor.place, first.start):
        note_certain(cursor.end)
        raise cursor.run_out() if first is None else cursor.give_up()
    note_certain(first.start)
    cursor.wait()
    if cursor.is_cut:  # the partner may have been about to come
        raise cursor.give_up()
    cursor.read_in_vain += cursor.end - first.after
    return End(first, is_paired=False)
