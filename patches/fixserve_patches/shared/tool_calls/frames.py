"""Reads one call with its tags, or several that share theirs."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fixserve import CallFormat
from fixserve_patches.shared.tool_calls.arguments import (
    better_value,
    check_encodable,
    retyped,
    types_of,
)
from fixserve_patches.shared.tool_calls.bodies import FoundCalls, read_body
from fixserve_patches.shared.tool_calls.cursor import Cursor, NoCallError
from fixserve_patches.shared.tool_calls.objects import parsed
from fixserve_patches.shared.tool_calls.syntax import ParsedCall, Schemas, Syntax

_GEMMA_CLOSING = "<tool_call|>"
# Each known opening tag, with its closing tag if it has one.
FRAMES = {
    "<tool_call>": "</tool_call>",
    "<|tool_call>": _GEMMA_CLOSING,
    "[TOOL_CALLS]": "",
    "<|python_tag|>": "",
}
_CLOSINGS = tuple(closing for closing in FRAMES.values() if closing)
# Gemma goes on with this, unless the server ends the reply there.
_AWAITING_A_RESULT = "<|tool_response>"
# Each odd call may lead our reader on to the end of the reply. After so many readings of all of it,
# the rest is left to the server's parser, so that the time stays linear.
_READINGS_IN_VAIN = 8
NO_OPENING = "no opening tag"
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
        others = (each.opening for each in (*self.added, self.own, self.learnt) if each)
        return [*FRAMES, *filter(None, others)]

    def is_the_models_own_way(self, found: FoundCalls) -> bool:
        """Return whether a call is written as the template or the server's parser expects."""
        if lacks_a_tag(found):
            return False
        return self.family is None or found.family in (self.family, "own", "added")

    def read(self, cursor: Cursor, *, may_be_bare: bool = False) -> FoundCalls:
        """Read the calls at the cursor, or raise NoCallError.

        Where a call `may_be_bare`, JSON needs no tags at all.
        """
        start = cursor.place
        cursor.is_committed = False
        for added in self.added:
            if cursor.takes(added.opening):
                return FoundCalls("added", self._between_marks(cursor, added))
        if self.family and cursor.read_in_vain > _READINGS_IN_VAIN * cursor.end:
            return self._read_as_the_server_does(cursor, start)
        try:
            return self._read_known(cursor, may_be_bare)
        except NoCallError:
            if self.family:
                return self._read_as_the_server_does(cursor, start)
        other = replace(cursor, place=start, is_committed=False)
        with suppress(NoCallError):
            if calls := self._read_other(other):
                cursor.place = other.place
                return FoundCalls("own", calls)
        if other.is_committed:
            cursor.place = other.place
            cursor.is_committed = True
        raise NoCallError

    def _read_known(self, cursor: Cursor, may_be_bare: bool) -> FoundCalls:
        """Read a call in the syntax of any known family."""
        opening = cursor.takes(*FRAMES)
        # With no tools, only what the unpatched server takes for a call is one.
        if not self.tools and not (self.own and opening == self.own.opening):
            raise NoCallError
        start = cursor.place
        found = read_body(cursor, self.tools, is_framed=bool(opening))
        inner = cursor.text[start : cursor.place]
        closing = _take_closing(cursor, opening)
        if not (opening or closing) and found.family == "json":
            if not may_be_bare:
                raise NoCallError
            return replace(found, family="bare")
        # A template may have nothing around its <function=...> tags, as Functionary's does.
        is_opened = opening or (self.learnt and inner.lstrip().startswith(self.learnt.opening))
        if not is_opened:
            found.slips.append(NO_OPENING)
        if FRAMES.get(opening) and not closing:
            found.slips.append(NO_CLOSING)
        if found.slips and not all(call.name in self.tools for call in found.calls):
            raise NoCallError
        if self.own and opening == self.own.opening and not found.slips:
            return self._merged_with_servers(found, _calls_in(inner, self.own))
        return found

    def _merged_with_servers(self, found: FoundCalls, servers: list[ParsedCall]) -> FoundCalls:
        """Take over the ids and the types that the server's parser gives, where it is right."""
        if [call.name for call in servers] != [call.name for call in found.calls]:
            return replace(found, slips=["a form that the server does not read"])
        pairs = list(zip(found.calls, servers, strict=True))
        for ours, theirs in pairs:
            for key in ours.arguments.keys() & theirs.arguments.keys():
                allowed = types_of(self.tools.get(ours.name), key)
                ours.arguments[key] = better_value(
                    ours.arguments[key], theirs.arguments[key], allowed
                )
        if all(ours.arguments == theirs.arguments for ours, theirs in pairs):
            return replace(found, calls=servers)
        return replace(found, slips=["a mistyped value"])

    def _read_as_the_server_does(self, cursor: Cursor, start: int) -> FoundCalls:
        """Read an odd form between the server's tags, which only its own parser knows."""
        other = replace(cursor, place=start)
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

    def _read_other(self, cursor: Cursor) -> list[ParsedCall]:
        """Read the calls of a model whose family is not known."""
        start = cursor.place
        if not (self.own and cursor.takes(self.own.opening)):
            return self._read_learnt(cursor)
        if self.own.closing and cursor.text.find(self.own.closing, cursor.place, cursor.end) < 0:
            cursor.wait()
            return self._read_unclosed(cursor, self.own, start)
        return self._between_marks(cursor, self.own)

    def _read_unclosed(self, cursor: Cursor, own: CallFormat, start: int) -> list[ParsedCall]:
        """Read a call in the server's format that lasts to the end of the reply."""
        cursor.is_committed = True
        calls: list[ParsedCall] = []
        if cursor.is_cut:
            # The server's parser may take a part of the arguments for all of them.
            cursor.place = start
            if calls := self._read_learnt(cursor):
                return calls
        else:
            calls = self._between_marks(cursor, replace(own, closing=""))
        cursor.place = cursor.end
        return calls if all(call.name in self.tools for call in calls) else []

    def _read_learnt(self, cursor: Cursor) -> list[ParsedCall]:
        """Read calls in the syntax that was learnt from the template, once the reply is whole."""
        if not (self.learnt and self.tools and cursor.sees(self.learnt.opening)):
            return []
        cursor.wait()
        try:
            text = cursor.text[: cursor.end]
            calls, cursor.place = self.learnt.read(text, cursor.place, self.tools)
            check_encodable([call.arguments for call in calls])
        except (ValueError, RecursionError):
            cursor.is_committed = True
            raise cursor.run_out() from None
        return calls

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
    if closing == _GEMMA_CLOSING:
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
    """Return the place after the closing tag of a call that could not be read."""
    formats = (*parser.added, parser.own)
    closings = [*_CLOSINGS, *(each.closing for each in formats if each and each.closing)]
    closing = re.compile("|".join(map(re.escape, closings)))
    has_ended = cursor.text.endswith((*closings, "}"), 0, cursor.place)
    if not has_ended or cursor.sees(*closings):
        try:
            cursor.until(closing)
        except NoCallError:
            return cursor.end
    return cursor.place
