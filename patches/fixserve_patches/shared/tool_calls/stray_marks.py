"""Finds out whether a call has really ended where its closing tags first stood.

A file may hold those tags. Its rest then follows the call, and ends with tags that close nothing.
"""

from dataclasses import replace

from fixserve_patches.shared.tool_calls.bodies import FoundCalls
from fixserve_patches.shared.tool_calls.cursor import Cursor
from fixserve_patches.shared.tool_calls.frames import Parser


class StrayMarks:
    """Looks through the rest of one reply, once that is whole."""

    def __init__(self) -> None:
        # The rest has no stray marks for these tags and keys, so no part of it is searched again.
        self._searched: set[object] = set()

    def settled(self, found: FoundCalls, parser: Parser, cursor: Cursor, start: int) -> FoundCalls:
        """Return the reading of the calls from `start` to the cursor that leaves no stray marks.

        If other calls come before such marks, any of them may be a part of a value. All of the
        rest is then text.
        """
        if found.raw_frame and (cursor.end, found.raw_frame) not in self._searched:
            cursor.wait()
            if found.raw_frame.has_stray_marks(cursor):
                raise cursor.give_up()
            self._searched.add((cursor.end, found.raw_frame))
        loose_end = found.loose_end
        if loose_end is None:
            return found
        cursor.wait()
        searched = (cursor.end, loose_end.tags, loose_end.key if loose_end.tags.nests else "")
        mark = None if searched in self._searched else loose_end.last_stray_mark(cursor)
        if mark is None:
            self._searched.add(searched)
            return found
        has_other_calls = loose_end.tags.inner_call.search(cursor.text, cursor.place, mark.start)
        if has_other_calls or len(found.calls) > 1:
            raise cursor.give_up()
        cursor.place = start
        cursor.drafts.clear()
        longer = parser.read(cursor, loose_end=replace(loose_end, mark=mark))
        if cursor.place < mark.after:  # only the server's parser has read it
            raise cursor.give_up()
        return longer
