"""Reads arguments that each stand between tags, as plain text."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from fixserve.protocol.collecting import HELD_AT_MOST
from fixserve.protocol.paths import at
from fixserve_patches.shared.tool_calls.arguments import (
    ITEM,
    fits,
    parameters_within,
    retyped,
    stays_text,
    typed,
    types_of,
)
from fixserve_patches.shared.tool_calls.cursor import (
    Cursor,
    NoCallError,
    ParsedCall,
    UnfinishedError,
)
from fixserve_patches.shared.tool_calls.escaping import CDATA, CDATA_END, Escaping
from fixserve_patches.shared.tool_calls.forms import KEY, Form, start_of_unfinished
from fixserve_patches.shared.tool_calls.objects import ObjectReader
from fixserve_patches.shared.tool_calls.raw_values import End, Mark, end_of_value

_NO_VALUE_END = "a value without its closing tag"
_MAX_DEPTH = 32


@dataclass(frozen=True)
class ArgumentTags:
    """The markup of one family's arguments.

    A call has its `head`, then a `key` and a `value_end` around each value, and then one of the
    `ends`. If `value_end` repeats the key, lists and objects are written with the same tags.
    The template puts `padding` around a value. A key whose type is `string_type` has a string.
    Only before the `last_tags` of a reply may the last value lack its end.
    """

    head: Form
    key: Form
    value_end: str
    ends: tuple[Form, ...]
    padding: tuple[str, str] = ("", "")
    string_type: str | None = None
    escaping: Escaping = Escaping.NONE
    last_tags: Form | None = None

    @property
    def nests(self) -> bool:
        return KEY in self.value_end

    @property
    def inner_call(self) -> re.Pattern[str]:
        """The pattern of a call's start, up to its first value."""
        last_line = Form(self.head.text.rpartition("\n")[2])
        return re.compile(rf"{last_line.source}\s*{self.key.source}")


class _Patterns(NamedTuple):
    """Finds the `marks` that open and close values, and those that are still `unfinished`."""

    marks: re.Pattern[str]
    unfinished: re.Pattern[str]


@lru_cache(maxsize=256)
def _patterns_of(tags: ArgumentTags, key: str) -> _Patterns:
    """Return the patterns in a value. Its `key` is empty unless the closing tag repeats it."""
    opens = Form(tags.key.text.replace(KEY, key)) if key else tags.key
    closes = tags.value_end.replace(KEY, key)
    following = (tags.key, *tags.ends)
    before_more = "|".join(form.source for form in following)
    closing = re.escape(closes) + ("" if key else rf"(?=\s*(?:{before_more}|(?P<last>\Z)))")
    unfinished = [opens, *(Form(closes + form.text) for form in following)]
    if tags.last_tags:
        unfinished.append(tags.last_tags)
    return _Patterns(
        re.compile(f"(?P<opens>{opens.source})|{closing}"),
        re.compile("|".join(form.unfinished_source for form in unfinished)),
    )


def _start_of_json(text: str, allowed: set[str]) -> Any:
    """Return the start of a list or an object that cannot be meant as a string, or else None."""
    reader = ObjectReader(Cursor(text, 0, len(text), is_whole=False), is_loose=True)
    with suppress(UnfinishedError, NoCallError):
        reader.read()
    is_certain = allowed and "string" not in allowed and isinstance(reader.value, (list, dict))
    return reader.value if is_certain and fits(reader.value, allowed) else None


@dataclass
class LooseEnd:
    """The value that begins at `start`, and would go on if stray closing tags came after its call.

    `mark` is the one of those that it has been found to end at.
    """

    tags: ArgumentTags
    key: str
    start: int
    mark: Mark | None = None

    def last_stray_mark(self, cursor: Cursor) -> Mark | None:
        """Return the last tag after the cursor that closes a value which nothing there opens."""
        marks = _patterns_of(self.tags, self.key if self.tags.nests else "").marks
        depth = 0
        stray = None
        for found in marks.finditer(cursor.text, cursor.place, cursor.end):
            if found["opens"]:
                depth += 1
            elif depth:
                depth -= 1
            elif found.groupdict().get("last") is None:  # a sentence may end with a tag's name
                stray = Mark(found.start(), found.end(), opens=False, may_end=True)
        return stray


@dataclass
class TaggedReader:
    """Reads the arguments of one call, whose tool has this schema of `parameters`.

    `loose_end` is given when the call is read again, with a value that is known to go on.
    """

    tags: ArgumentTags
    cursor: Cursor
    parameters: Any
    loose_end: LooseEnd | None = None
    slips: list[str] = field(default_factory=list)
    _has_a_lone_mark: bool = False

    def read_into(self, call: ParsedCall) -> None:
        """Fill in the call's arguments, and stop before whatever follows the last."""
        arguments = call.arguments
        while slots := self.tags.key.take(self.cursor):
            key = slots["key"]
            if key in arguments:
                again: dict[str, Any] = {}
                self._read_value(key, slots.get("type"), again)
                if again[key] != arguments[key]:  # one of them may be a part of another value
                    raise self.cursor.give_up()
            else:
                self._read_value(key, slots.get("type"), arguments)

    def _read_value(self, key: str, kind: str | None, arguments: dict[str, Any]) -> None:
        cursor = self.cursor
        start = cursor.place
        is_a_string = kind is not None and kind == self.tags.string_type
        allowed = types_of(self.parameters, key)
        patterns = _patterns_of(self.tags, key if self.tags.nests else "")

        def note_certain(end: int) -> None:
            end = min(end, start_of_unfinished(patterns.unfinished, cursor))
            written = cursor.text[start:end].removeprefix(self.tags.padding[0]).rstrip()
            text = self.tags.escaping.certain_start(written)
            if self._is_nested(text, allowed):
                return
            if stays_text(text, allowed):
                arguments[key] = text
            elif len(text) >= HELD_AT_MOST and (start_of_value := _start_of_json(text, allowed)):
                arguments[key] = start_of_value

        mark, is_paired = self.find_end(key, arguments, patterns, note_certain)
        text = self._unwrapped(cursor.text[start : mark.start])
        cursor.place = mark.after
        if mark.opens:
            self.slips.append(_NO_VALUE_END)
        if is_a_string:
            arguments[key] = retyped({key: text}, self.parameters)[key]
        else:
            arguments[key] = self._value(text, self.parameters, key, _MAX_DEPTH)
        is_settled = self.loose_end is not None and self.loose_end.mark is not None
        if isinstance(arguments[key], str) and not (self._has_a_lone_mark or is_settled):
            self.loose_end = LooseEnd(self.tags, key, start)
            self._has_a_lone_mark = not (is_paired or mark.opens)

    def find_end(
        self,
        key: str,
        given: dict[str, Any],
        patterns: _Patterns,
        note_certain: Callable[[int], None],
    ) -> End:
        """Return the end of the value that begins at the cursor."""
        cursor = self.cursor
        start = cursor.place
        if self.loose_end and self.loose_end.start == start and self.loose_end.mark:
            return End(self.loose_end.mark, is_paired=False)
        if end := self._end_at_the_last_tags(patterns):
            self.slips.append(_NO_VALUE_END)
            return end
        marks = self._marks(patterns, awaited=self._awaited(key, given))
        return end_of_value(cursor, marks, self.tags.inner_call, note_certain)

    def _end_at_the_last_tags(self, patterns: _Patterns) -> End | None:
        """Return the end of a value that has no tags of arguments after it in the whole reply."""
        cursor = self.cursor
        if not (self.tags.last_tags and cursor.is_whole) or cursor.is_cut:
            return None
        has_tags = cursor.text.find(self.tags.value_end, cursor.place, cursor.end) >= 0
        if has_tags or patterns.marks.search(cursor.text, cursor.place, cursor.end):
            return None
        last_tags = re.compile(rf"(?<=\n){self.tags.last_tags.source}\s*\Z")
        found = last_tags.search(cursor.text, cursor.place, cursor.end)
        return found and End(Mark(found.start(), found.start(), False, True), is_paired=True)

    def _awaited(self, key: str, given: dict[str, Any]) -> set[str]:
        """Return the keys that may still come in this call."""
        properties = at(self.parameters, ("properties",))
        return set(properties) - {key, *given} if isinstance(properties, dict) else set()

    def _marks(self, patterns: _Patterns, awaited: set[str]) -> Iterator[Mark]:
        cursor = self.cursor
        text = cursor.text
        is_wrapped = self.tags.escaping is Escaping.CDATA and text.startswith(CDATA, cursor.place)
        for found in patterns.marks.finditer(text, cursor.place, cursor.end):
            start = found.start()
            if found["opens"]:
                # Within a CDATA section, only the tags around another one count.
                if not is_wrapped or text.startswith(CDATA, found.end()):
                    may_end = not is_wrapped and self._begins_one_of(awaited, found)
                    yield Mark(start, start, opens=True, may_end=may_end)
                continue
            is_decided = cursor.is_whole or found.groupdict().get("last") is None
            if is_decided and (not is_wrapped or text.endswith(CDATA_END, 0, start)):
                yield Mark(start, found.end(), opens=False, may_end=True)

    def _begins_one_of(self, keys: set[str], opening: re.Match[str]) -> bool:
        """Return whether a tag is where the template would put it after a value, with such a key.

        The model may then have left out the end of that value.
        """
        text = self.cursor.text
        # The padding after the tag may be still to come.
        after = text[opening.end() : opening.end() + len(self.tags.padding[0])]
        is_laid_out = text.endswith("\n", 0, opening.start()) and after in self.tags.padding[0]
        if not is_laid_out or opening.start() <= self.cursor.place + len(self.tags.padding[0]):
            return False
        slots = self.tags.key.take(Cursor(text, opening.start(), opening.end(), is_whole=True))
        return slots is not None and slots["key"] in keys

    def _unwrapped(self, written: str) -> str:
        before, after = self.tags.padding
        return self.tags.escaping.undone(written.removeprefix(before).removesuffix(after))

    def _is_nested(self, text: str, allowed: set[str]) -> bool:
        """Return whether a value with this start may be a list or an object in tags."""
        if not self.tags.nests or (allowed and not allowed & {"array", "object"}):
            return False
        opening = self.tags.key.opening
        return text.lstrip().startswith(opening) or opening.startswith(text.lstrip())

    def _value(self, text: str, parameters: Any, key: str, depth: int) -> Any:
        allowed = types_of(parameters, key)
        if not self._is_nested(text, allowed) or depth == 0:
            return typed(text, parameters, key)
        try:
            members = list(self._members_in(text))
        except NoCallError:
            return typed(text, parameters, key)
        within = parameters_within(parameters, key)
        values = [(name, self._value(each, within, name, depth - 1)) for name, each in members]
        if not members and ("string" in allowed or not allowed):
            return text
        is_a_list = all(name == ITEM for name, _ in members) and ("array" in allowed or not allowed)
        return [value for _, value in values] if is_a_list else dict(values)

    def _members_in(self, text: str) -> Iterator[tuple[str, str]]:
        """Yield the key and the text of each member of a list or an object."""
        cursor = Cursor(text, 0, len(text), is_whole=True)
        inner = TaggedReader(self.tags, cursor, None)
        while not cursor.is_at_the_end():
            slots = self.tags.key.take(cursor)
            if slots is None:
                raise NoCallError
            start = cursor.place
            patterns = _patterns_of(self.tags, slots["key"])
            mark = inner.find_end(slots["key"], {}, patterns, lambda end: None).mark
            cursor.place = mark.after
            yield slots["key"], text[start : mark.start]
