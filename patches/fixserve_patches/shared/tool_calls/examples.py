"""Tells markup that a reply only shows, as an example, from markup that it means.

Markup is an example only where the text around it makes that clear. In any doubt it is meant, as
it is for the unpatched servers.
"""

import re

from fixserve_patches.shared.tool_calls.cursor import Cursor
from fixserve_patches.shared.tool_calls.prose import Fence, Prose

# So much of the line after a call is enough to tell whether a sentence goes on.
_LOOK_AHEAD = 12
_UNFINISHED_SENTENCE = re.compile(r"[\w,:] ?$")
_BETWEEN_WORDS = re.compile(r"[\w,] $")
_PUNCTUATION = re.compile(r"[.,;:!?](?:\s|$)|[\u3001\u3002\uff0c]")
_VERB_OF_A_SUBJECT = re.compile(r" (?:is|was|would|means|shows) ")
_WORDS_AFTER_A_TAG = re.compile(r" (?:is|was|and|or|tags?|opens|starts|begins|marks|means)\b")
_ENCLOSING = {'"': '"', "'": "'", "(": ")", "\u201c": "\u201d", "\u300c": "\u300d"}
# A call may follow the closing fence at once, and its tags start with one of the last two.
_AFTER_A_CLOSING_FENCE = ("\r", "\n", "<", "[")
_START_OF_A_THOUGHT = re.compile(r"[\nA-Za-z0-9]")


def may_show_a_call(before: Prose) -> bool:
    """Return whether the text before a call leaves it open that the call is an example."""
    return bool(before.fence or before.open_backticks or before.is_indented_as_code)


def is_a_place_for_calls(before: Prose) -> bool:
    """Return whether nothing in the text before a call suggests that it is an example."""
    return not (may_show_a_call(before) or before.is_quoted or before.line[-1:] in _ENCLOSING)


def names_a_tag(before: Prose, after: Cursor) -> bool:
    """Return whether a tag with no call after it, which ends at the cursor, is in a sentence."""
    if _BETWEEN_WORDS.search(before.line):
        return True
    rest = after.rest_of_line(_LOOK_AHEAD)
    return bool(_WORDS_AFTER_A_TAG.match(rest) or _PUNCTUATION.match(rest))


def shows_a_call(before: Prose, after: Cursor) -> bool:
    """Return whether the calls that end at the cursor are quoted, in code, or in a sentence."""
    # Many templates put nothing between the last line of the text, quoted or not, and a call.
    follows_a_word = bool(before.line.strip(">")) and not before.line[-1].isspace()
    if before.is_quoted and not follows_a_word:
        return True
    if before.is_indented_as_code and not after.is_at_the_end():
        return True
    fence = before.fence
    if fence and after.sees(fence.marks):
        marks = _marks_of(fence).search(after.text, after.place, after.end)
        if marks and _is_closing(marks, after):
            return True
    return _is_inside_a_line(before, after.rest_of_line(_LOOK_AHEAD))


def _is_inside_a_line(before: Prose, rest: str) -> bool:
    """Return whether the `rest` of the line continues the code span or sentence `before`."""
    backticks = before.open_backticks
    if backticks and re.match(rf" ?{backticks}(?![\w`])", rest):
        return True
    closing = _ENCLOSING.get(before.line[-1:])
    if closing and re.match(rf"{re.escape(closing)}(?!\w)", rest):
        return True
    if _VERB_OF_A_SUBJECT.match(rest):
        return True
    if _PUNCTUATION.match(rest):
        return bool(_UNFINISHED_SENTENCE.search(before.line))
    goes_on_with_a_word = rest.startswith(" ") and rest[1:2].islower()
    return goes_on_with_a_word and bool(_BETWEEN_WORDS.search(before.line))


def shows_a_tag(before: Prose, after: Cursor) -> bool:
    """Return whether the tag that ends at the cursor is only named, and opens no reasoning."""
    if before.is_in_a_code_block:
        return True
    is_in_code = bool(before.open_backticks) or before.is_quoted or before.is_indented_as_code
    is_in_a_sentence = before.line[-1:] in _ENCLOSING or _UNFINISHED_SENTENCE.search(before.line)
    if not (is_in_code or is_in_a_sentence):
        return False
    if after.place == after.end:
        after.wait()
    if is_in_code:
        return not after.text.startswith("\n", after.place)
    return not _START_OF_A_THOUGHT.match(after.text, after.place)


def end_of_the_code_block(fence: Fence, cursor: Cursor) -> int | None:
    """Return the place of the fence that closes the block, or None if the reply ends first."""
    for marks in _marks_of(fence).finditer(cursor.text, cursor.place, cursor.end):
        if _is_closing(marks, cursor):
            return marks.start()
    cursor.wait()
    return None


def _marks_of(fence: Fence) -> re.Pattern[str]:
    return re.compile(rf"{fence.marks}+[ \t]*")


def _is_closing(marks: re.Match[str], cursor: Cursor) -> bool:
    if marks.end() < cursor.end:
        return cursor.text.startswith(_AFTER_A_CLOSING_FENCE, marks.end())
    cursor.wait()
    return True
