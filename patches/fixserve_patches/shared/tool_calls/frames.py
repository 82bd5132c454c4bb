"""Reads one call with its tags, or several that share theirs."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fixserve import CallFormat
from fixserve.protocol.collecting import STREAMED_FROM
from fixserve_patches.shared.tool_calls.arguments import (
    better_value,
    retyped,
    types_of,
)
from fixserve_patches.shared.tool_calls.bodies import GEMMA_FRAME, FoundCalls, read_body
from fixserve_patches.shared.tool_calls.cursor import (
    AmbiguousError,
    Cursor,
    NoCallError,
    ParsedCall,
)
from fixserve_patches.shared.tool_calls.objects import parsed
from fixserve_patches.shared.tool_calls.options import Schemas
from fixserve_patches.shared.tool_calls.syntax import NO_OPENING, Syntax
from fixserve_patches.shared.tool_calls.tagged import LooseEnd

# Each known opening tag, with its closing tag if it has one.
FRAMES = {
    "<tool_call>": "</tool_call>",
    GEMMA_FRAME.opening: GEMMA_FRAME.closing,
    "[TOOL_CALLS]": "",
    "<|python_tag|>": "",
}
_CLOSINGS = tuple(closing for closing in FRAMES.values() if closing)
# Gemma goes on with this, unless the server ends the reply there.
_AWAITING_A_RESULT = "<|tool_response>"
# Each odd call may lead our reader on to the end of the reply. After so many readings of all of it,
# the rest is left to the server's parser, so that the time stays linear.
_READINGS_IN_VAIN = 8
NO_CLOSING = "no closing tag"


def lacks_a_tag(found: FoundCalls) -> bool:
    return NO_OPENING in found.slips or NO_CLOSING in found.slips


@dataclass(frozen=True)
class Parser:
    """Reads the calls to `tools` in one model's replies.

    `family` is the model's own, if it is a known one. `own` is the server's parser, `learnt` what
    the template shows of another family, and `added` are the formats of plugins.
    """

    tools: Schemas
    family: str | None = None
    own: CallFormat | None = None
    learnt: Syntax | None = None
    added: Sequence[CallFormat] = ()

    @property
    def openings(self) -> list[str]:
        return [*self._tags, *(self.learnt.openings if self.learnt else ())]

    @property
    def _tags(self) -> list[str]:
        others = (each.opening for each in (*self.added, self.own) if each)
        return [*FRAMES, *filter(None, others)]

    def sees_an_opening(self, cursor: Cursor) -> bool:
        """Return whether the first tag of a call is at the cursor."""
        return bool(cursor.sees(*self._tags)) or self._is_learnt_next(cursor)

    def is_the_models_own_way(self, found: FoundCalls) -> bool:
        """Return whether a call is written as the template or the server's parser expects."""
        if lacks_a_tag(found):
            return False
        return self.family is None or found.family in (self.family, "own", "added")

    def read(
        self, cursor: Cursor, *, may_be_bare: bool = False, loose_end: LooseEnd | None = None
    ) -> FoundCalls:
        """Read the calls at the cursor, or raise NoCallError.

        Where a call `may_be_bare`, JSON needs no tags at all. `loose_end` is a value in these
        calls that is known to go on beyond its first closing tag.
        """
        start = cursor.place
        cursor.is_committed = False
        for added in self.added:
            if cursor.takes(added.opening):
                return FoundCalls("added", self._between_marks(cursor, added))
        if cursor.read_in_vain > _READINGS_IN_VAIN * cursor.end:
            return self._read_as_the_server_does(cursor, start)
        try:
            if self.learnt and self._is_learnt_next(cursor):
                found = self.learnt.read(cursor, self.tools, loose_end)
            else:
                found = self._read_known(cursor, may_be_bare, loose_end)
        except AmbiguousError:
            raise
        except NoCallError:
            if self.family:
                return self._read_as_the_server_does(cursor, start)
            return self._read_other(cursor, start)
        if found.slips and not all(call.name in self.tools for call in found.calls):
            raise NoCallError
        return self._with_servers_reading(found, cursor.text[start : cursor.place])

    def _is_learnt_next(self, cursor: Cursor) -> bool:
        return bool(self.learnt and self.tools and self.learnt.is_next(cursor))

    def _read_known(
        self, cursor: Cursor, may_be_bare: bool, loose_end: LooseEnd | None
    ) -> FoundCalls:
        """Read a call in the syntax of any known family."""
        opening = cursor.takes(*FRAMES)
        # With no tools, only what the unpatched server takes for a call is one.
        if not self.tools and not (self.own and opening == self.own.opening):
            raise NoCallError
        found = read_body(cursor, self.tools, is_framed=bool(opening), loose_end=loose_end)
        closing = _take_closing(cursor, opening)
        if not (opening or closing) and found.family == "json":
            if not may_be_bare:
                raise NoCallError
            return replace(found, family="bare")
        if not opening:
            found.slips.append(NO_OPENING)
        if FRAMES.get(opening) and not closing:
            found.slips.append(NO_CLOSING)
        return found

    def _with_servers_reading(self, found: FoundCalls, written: str) -> FoundCalls:
        """Return calls with what the server's parser adds to them, if they are in its format."""
        written = written.strip().removesuffix(_AWAITING_A_RESULT)
        # A long call may have been streamed, and cannot change any more.
        is_long = len(json.dumps([call.arguments for call in found.calls])) >= STREAMED_FROM
        if not (self.own and written.startswith(self.own.opening)) or found.slips or is_long:
            return found
        inner = written.removeprefix(self.own.opening).removesuffix(self.own.closing)
        return self._merged_with_servers(found, _calls_in(inner, self.own))

    def _merged_with_servers(self, found: FoundCalls, servers: list[ParsedCall]) -> FoundCalls:
        """Take over the ids and the types that the server's parser gives, where it is right."""
        if [call.name for call in servers] != [call.name for call in found.calls]:
            return replace(found, slips=["a form that the server does not read"])
        pairs = list(zip(found.calls, servers, strict=True))
        for ours, theirs in pairs if found.are_untyped else ():
            for key in ours.arguments.keys() & theirs.arguments.keys():
                allowed = types_of(self.tools.get(ours.name), key)
                ours.arguments[key] = better_value(
                    ours.arguments[key], theirs.arguments[key], allowed
                )
        calls = [replace(ours, id=theirs.id or ours.id) for ours, theirs in pairs]
        is_the_same = all(ours.arguments == theirs.arguments for ours, theirs in pairs)
        return replace(found, calls=calls, slips=[] if is_the_same else ["a mistyped value"])

    def _read_as_the_server_does(self, cursor: Cursor, start: int) -> FoundCalls:
        """Read an odd form between the server's tags, which only its own parser knows."""
        other = cursor.at(start)
        if not (self.own and other.takes(self.own.opening)):
            raise NoCallError
        # A closing tag may then be a part of the argument that was being written.
        if cursor.is_cut and cursor.place == cursor.end:
            raise NoCallError
        # Prose that only names the tag must not be held back.
        is_named = other.rest_of_line(1) and not other.sees("{", "[", "<", *self.tools)
        if is_named and not cursor.is_committed:
            raise NoCallError
        if not self.own.closing:
            other.wait()
        closing = re.escape(self.own.closing) or r"\Z"
        text = other.until(re.compile(f"{closing}|(?={re.escape(self.own.opening)})"))
        is_closed = other.text.endswith(self.own.closing, 0, other.place)
        calls = _calls_in(text, self.own) if is_closed else []
        # Some parsers take any word for a name.
        if not calls or any(call.name not in self.tools for call in calls):
            raise NoCallError
        cursor.read_in_vain += max(cursor.place - other.place, 0)
        cursor.place = other.place
        return FoundCalls("own", calls)

    def _read_other(self, cursor: Cursor, start: int) -> FoundCalls:
        """Have the server's parser read the calls of a model whose family is not known."""
        own = self.own
        other = cursor.at(start)
        if not (own and other.takes(own.opening)):
            raise NoCallError
        cursor.place = other.place
        cursor.is_committed = True
        if not own.closing or cursor.text.find(own.closing, cursor.place, cursor.end) >= 0:
            calls = self._between_marks(cursor, own)
            if own.closing and own.opening in cursor.text[other.place : cursor.place]:
                raise cursor.give_up()  # that closing tag is an example's
            return FoundCalls("own", calls)
        # Of a cut call, the server's parser may take a part of the arguments for all of them.
        if cursor.is_cut:
            raise cursor.run_out()
        calls = self._between_marks(cursor, replace(own, closing=""))
        if not all(call.name in self.tools for call in calls):
            raise NoCallError
        return FoundCalls("own", calls)

    def _between_marks(self, cursor: Cursor, call_format: CallFormat) -> list[ParsedCall]:
        """Read up to a format's closing mark, and have that format parse the text."""
        cursor.is_committed = True
        if not call_format.closing:
            cursor.wait()
        text = cursor.until(re.compile(re.escape(call_format.closing) or r"\Z"))
        calls = _calls_in(text, call_format)
        if not calls:
            raise NoCallError
        return [
            replace(call, arguments=retyped(call.arguments, self.tools.get(call.name)))
            for call in calls
        ]


def _take_closing(cursor: Cursor, opening: str) -> str:
    """Move past any known closing tag and return it, unless this opening never has one."""
    may_be_closed = not opening or FRAMES[opening]
    closing = cursor.takes(*_CLOSINGS) if may_be_closed else ""
    if opening and not closing and cursor.is_cut:
        _skip_a_cut_tag(cursor, FRAMES[opening])
    if closing == GEMMA_FRAME.closing:
        cursor.takes(_AWAITING_A_RESULT)
    return closing


def _skip_a_cut_tag(cursor: Cursor, tag: str) -> None:
    """Move to the end of the reply if all that is left is the start of this tag."""
    if cursor.end - cursor.place <= 2 * len(tag):
        rest = cursor.text[cursor.place : cursor.end].lstrip()
        if tag.startswith(rest):
            cursor.place = cursor.end


def _calls_in(text: str, call_format: CallFormat) -> list[ParsedCall]:
    """Return the calls that a server's or a plugin's parser finds, or none if it fails."""
    try:
        given: Any = call_format.parse(text.strip())
        entries = [given] if isinstance(given, dict) else given
        calls = [
            ParsedCall(entry["name"].strip(), _as_object(entry["arguments"]), entry.get("id") or "")
            for entry in entries
        ]
    except Exception:
        return []
    return calls if all(call.name for call in calls) else []


def _as_object(arguments: Any) -> dict[str, Any]:
    """Return arguments as a JSON object, or raise. A parser may give values such as a set."""
    text = arguments if isinstance(arguments, str) else json.dumps(dict(arguments))
    return {**parsed(text)}


def end_of_a_broken_call(cursor: Cursor, parser: Parser) -> int:
    """Return the place after the closing tag of a call that could not be read.

    A call that begins inside it is a part of it, and needs a closing tag of its own.
    """
    formats = [each for each in (*parser.added, parser.own) if each and each.closing]
    frames = {opening: closing for opening, closing in FRAMES.items() if closing}
    frames |= {each.opening: each.closing for each in formats}
    if parser.learnt and parser.learnt.last_tag:
        frames[parser.learnt.openings[0]] = parser.learnt.last_tag
    closings = tuple(frames.values())
    if cursor.text.endswith((*closings, "}"), 0, cursor.place) and not cursor.sees(*closings):
        return cursor.place
    depth = 0
    marks = re.compile("|".join(map(re.escape, (*closings, *frames))))
    for mark in marks.finditer(cursor.text, cursor.place, cursor.end):
        depth += -1 if mark[0] in closings else 1
        if depth < 0:
            return mark.end()
    cursor.wait()
    return cursor.end
