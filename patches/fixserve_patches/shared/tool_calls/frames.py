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
from fixserve_patches.shared.tool_calls.bodies import Found, read_body
from fixserve_patches.shared.tool_calls.cursor import Cursor, NoCallError
from fixserve_patches.shared.tool_calls.objects import parsed
from fixserve_patches.shared.tool_calls.syntax import Call, Schemas, Syntax

FRAMES = {"<tool_call>": "</tool_call>", "<|tool_call>": "<tool_call|>"}
FRAMES |= {"[TOOL_CALLS]": "", "<|python_tag|>": ""}
_CLOSINGS = tuple(filter(None, FRAMES.values()))
# Gemma goes on with this, unless the server ends the reply there.
_AWAITING_A_RESULT = "<|tool_response>"
# Each odd call may lead our reader on to the end of the reply. After so many readings of all of it,
# the rest is left to the server's parser, so that the time stays linear.
_READINGS_IN_VAIN = 8
NO_OPENING, NO_CLOSING = "no opening tag", "no closing tag"


@dataclass(frozen=True)
class Parser:
    """What reads the calls to `tools` in one model's replies.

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

    def is_the_models_own_way(self, found: Found) -> bool:
        """Return whether a call is written as the template or the server's parser expects."""
        is_whole = not {NO_OPENING, NO_CLOSING} & {*found.slips}
        return is_whole and (self.family is None or found.family in (self.family, "own", "added"))

    def read(self, cursor: Cursor, *, may_be_bare: bool = False) -> Found:
        """Where a call `may_be_bare`, JSON needs no tags at all."""
        start, cursor.is_committed = cursor.place, False
        for added in self.added:
            if cursor.takes(added.opening):
                return Found("added", self._between_marks(cursor, added))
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
                return Found("own", calls)
        if other.is_committed:
            cursor.place, cursor.is_committed = other.place, True
        raise NoCallError

    def _read_known(self, cursor: Cursor, may_be_bare: bool) -> Found:
        opening = cursor.takes(*FRAMES)
        if not self.tools and not (self.own and opening == self.own.opening):
            raise NoCallError  # with no tools, only what the bare server takes for a call is one
        start, found = cursor.place, read_body(cursor, self.tools, is_framed=bool(opening))
        inner = cursor.text[start : cursor.place]
        closing = cursor.takes(*_CLOSINGS) if FRAMES.get(opening, True) else ""
        if not closing and cursor.is_cut and opening in FRAMES:
            _skip_a_cut_tag(cursor, FRAMES[opening])
        if closing == _CLOSINGS[1]:
            cursor.takes(_AWAITING_A_RESULT)
        if not (opening or closing) and found.family == "json":
            if not may_be_bare:
                raise NoCallError
            return replace(found, family="bare")
        # A template may have nothing around its <function=...> tags, as Functionary's does.
        is_opened = opening or (self.learnt and inner.lstrip().startswith(self.learnt.opening))
        found.slips += [NO_OPENING] * (not is_opened)
        found.slips += [NO_CLOSING] * bool(FRAMES.get(opening) and not closing)
        if found.slips and not all(call.name in self.tools for call in found.calls):
            raise NoCallError
        if self.own and opening == self.own.opening and not found.slips:
            return self._beside_own(found, _calls_in(inner, self.own))
        return found

    def _beside_own(self, found: Found, own: list[Call]) -> Found:
        """Take over the ids and the types that the server's parser gives, where it is right."""
        if [call.name for call in own] != [call.name for call in found.calls]:
            return replace(found, slips=["a form that the server does not read"])
        for call, its in zip(found.calls, own, strict=True):
            for key in call.arguments.keys() & its.arguments.keys():
                allowed = types_of(self.tools.get(call.name), key)
                call.arguments[key] = better_value(call.arguments[key], its.arguments[key], allowed)
        is_same = all(a.arguments == b.arguments for a, b in zip(found.calls, own, strict=True))
        return replace(found, calls=own) if is_same else replace(found, slips=["a mistyped value"])

    def _read_as_the_server_does(self, cursor: Cursor, start: int) -> Found:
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
        return Found("own", calls)

    def _read_other(self, cursor: Cursor) -> list[Call]:
        """Read the calls of a model whose family is not known."""
        start = cursor.place
        if not (self.own and cursor.takes(self.own.opening)):
            return self._read_learnt(cursor)
        if self.own.closing and cursor.text.find(self.own.closing, cursor.place, cursor.end) < 0:
            cursor.wait()
            return self._read_unclosed(cursor, self.own, start)
        return self._between_marks(cursor, self.own)

    def _read_unclosed(self, cursor: Cursor, own: CallFormat, start: int) -> list[Call]:
        """Read a call in the server's format that lasts to the end of the reply."""
        cursor.is_committed = True
        calls: list[Call] = []
        if cursor.is_cut:
            # The server's parser may take a part of the arguments for all of them.
            cursor.place = start
            if calls := self._read_learnt(cursor):
                return calls
        else:
            calls = self._between_marks(cursor, replace(own, closing=""))
        cursor.place = cursor.end
        return calls if all(call.name in self.tools for call in calls) else []

    def _read_learnt(self, cursor: Cursor) -> list[Call]:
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

    def _between_marks(self, cursor: Cursor, marked: CallFormat) -> list[Call]:
        cursor.is_committed = True
        if not marked.closing:
            cursor.wait()
        text = cursor.until(re.compile(re.escape(marked.closing) or r"\Z"))
        if not (calls := _calls_in(text, marked)):
            raise NoCallError
        return [replace(c, arguments=retyped(c.arguments, self.tools.get(c.name))) for c in calls]


def _skip_a_cut_tag(cursor: Cursor, tag: str) -> None:
    if cursor.end - cursor.place <= 2 * len(tag):
        rest = cursor.text[cursor.place : cursor.end].lstrip()
        if tag.startswith(rest):
            cursor.place = cursor.end


def _calls_in(text: str, marked: CallFormat) -> list[Call]:
    try:
        given: Any = marked.parse(text.strip())
        calls = [
            Call(each["name"].strip(), _as_object(each["arguments"]), each.get("id") or "")
            for each in ([given] if isinstance(given, dict) else given)
        ]
    except Exception:
        return []
    return calls if all(call.name for call in calls) else []


def _as_object(arguments: Any) -> dict[str, Any]:
    """A parser may give Python values, such as a set, that JSON lacks."""
    text = arguments if isinstance(arguments, str) else json.dumps(dict(arguments))
    return {**parsed(text)}


def end_of_a_broken_call(cursor: Cursor, parser: Parser) -> int:
    """The place after its closing tag."""
    closings = [*_CLOSINGS, *(f.closing for f in (*parser.added, parser.own) if f and f.closing)]
    closing = re.compile("|".join(map(re.escape, closings)))
    has_ended = cursor.text.endswith((*closings, "}"), 0, cursor.place)
    if not has_ended or cursor.sees(*closings):
        try:
            cursor.until(closing)
        except NoCallError:
            return cursor.end
    return cursor.place
