"""The syntaxes of tool calls that are learnt from a template."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from fixserve_patches.shared.tool_calls import bodies
from fixserve_patches.shared.tool_calls.bodies import FoundCalls
from fixserve_patches.shared.tool_calls.cursor import (
    AmbiguousError,
    Cursor,
    NoCallError,
    ParsedCall,
)
from fixserve_patches.shared.tool_calls.forms import TAG, Closing, Form
from fixserve_patches.shared.tool_calls.options import Schemas
from fixserve_patches.shared.tool_calls.tagged import ArgumentTags, LooseEnd

LEARNT = "learnt"
NO_OPENING = "no opening tag"


class Syntax(Protocol):
    """Reads a run of calls, which begins with one of the `openings`. The first is the usual one.

    Its `last_tag` is the one that closes that, or empty.
    """

    @property
    def openings(self) -> tuple[str, ...]: ...
    @property
    def last_tag(self) -> str: ...
    def is_next(self, cursor: Cursor) -> bool: ...
    def read(self, cursor: Cursor, tools: Schemas, loose_end: LooseEnd | None) -> FoundCalls: ...


@dataclass(frozen=True)
class JsonKeys:
    """The keys of a call's name and of its arguments. With none, its one key is the name."""

    name: str
    arguments: str

    def call_in(self, entry: Any) -> tuple[Any, Any]:
        """Return the name and the arguments in one call's object."""
        if not (isinstance(entry, dict) and entry):
            return None, None
        if not self.name:
            return next(iter(entry.items()))
        arguments = entry.get(self.arguments, entry.get("arguments"))
        # Other keys may be arguments in the wrong place.
        is_clear = arguments is not None or len(entry) == 1
        return (entry.get(self.name), arguments) if is_clear else (None, None)


@dataclass(frozen=True)
class Framed:
    """Calls between fixed texts: a `section`'s start, each call's `head`, and the `closing`.

    `between` leads from one call to the next head, if the template writes several. The arguments
    stand in `tags`, or in an object with these `keys`, or else are an object of their own. Models
    may leave out the head's `id_part`. If it `keeps_ids`, the template needs the model's own.
    """

    section: Form
    head: Form
    between: Closing | None
    closing: Closing
    tags: ArgumentTags | None = None
    keys: JsonKeys | None = None
    id_part: str = ""
    keeps_ids: bool = False

    @property
    def openings(self) -> tuple[str, ...]:
        found = (self.section.opening, self.head.opening)
        return tuple(dict.fromkeys(opening for opening in found if opening))

    @property
    def last_tag(self) -> str:
        ends = [form.text for form in self.tags.ends] if self.tags else []
        tags = TAG.findall("".join([*ends, self.closing.text]))
        # A tag that ends the model's turn never reaches a reader.
        return next((tag for tag in reversed(tags) if "/" in tag or "end" in tag.lower()), "")

    def is_next(self, cursor: Cursor) -> bool:
        ahead = cursor.ahead()
        return (self._takes_section(ahead) or bool(self.head.opening)) and self._is_a_call(ahead)

    def read(self, cursor: Cursor, tools: Schemas, loose_end: LooseEnd | None) -> FoundCalls:
        """Return the calls at the cursor, or raise NoCallError."""
        is_opened = self._takes_section(cursor) or not self.section.text
        found = self._read_one(cursor, tools, loose_end)
        if not is_opened:
            found.slips.append(NO_OPENING)
        while self.between is not None:
            end = cursor.place
            self.between.skip(cursor)
            try:
                if not self._is_a_call(cursor):
                    raise NoCallError
                found.add(self._read_one(cursor, tools, loose_end))
            except AmbiguousError:
                raise
            except NoCallError:  # the calls before a broken one stand
                cursor.place = end
                break
        self.closing.skip(cursor)
        return found

    def _takes_section(self, cursor: Cursor) -> bool:
        return bool(self.section.text) and self.section.take(cursor) is not None

    def _is_a_call(self, cursor: Cursor) -> bool:
        ahead = cursor.ahead()
        if self._is_in_json(ahead):
            return True
        if self._take_head(ahead) is None:
            return False
        if self.tags:
            return any(form.is_next(ahead) for form in (self.tags.key, *self.tags.ends))
        return bool(ahead.sees("{", "[") if self.keys else ahead.sees("{"))

    def _is_in_json(self, cursor: Cursor) -> bool:
        """Return whether the usual JSON follows a call's first tag, as some templates allow."""
        ahead = cursor.ahead()
        return bool(self.tags and ahead.takes(self.head.opening) and ahead.sees("{"))

    def _take_head(self, cursor: Cursor) -> dict[str, str] | None:
        slots = self.head.take(cursor)
        if slots is None and self.id_part:
            return Form(self.head.text.replace(self.id_part, "")).take(cursor)
        return slots

    def _read_one(self, cursor: Cursor, tools: Schemas, loose_end: LooseEnd | None) -> FoundCalls:
        if self._is_in_json(cursor):
            cursor.takes(self.head.opening)
            found = bodies.read_body(cursor, tools, is_framed=True)
            self._takes_an_end(cursor)
            return replace(found, family=LEARNT)
        start = cursor.place
        slots = self._take_head(cursor)
        if slots is None:
            raise NoCallError
        closings = TAG.findall(self.closing.text)[:1]
        if self.keys:
            return bodies.calls_in_json(cursor, LEARNT, self.keys.call_in, tools, closings)
        name = slots["name"]
        # Without a tag, only the name of a tool tells a call from ordinary text.
        if name not in tools and not TAG.search(self.section.text + self.head.text):
            raise NoCallError
        identifier = TAG.sub("", cursor.text[start : cursor.place]).strip()
        call = cursor.begin(name, identifier if self.keeps_ids else "")
        if self.tags is None:
            return bodies.arguments_in_json(cursor, LEARNT, call, tools, closings)
        return self._read_tagged(self.tags, cursor, call, tools, loose_end)

    def _read_tagged(
        self,
        tags: ArgumentTags,
        cursor: Cursor,
        call: ParsedCall,
        tools: Schemas,
        loose_end: LooseEnd | None,
    ) -> FoundCalls:
        found = bodies.tagged_arguments(cursor, LEARNT, tags, call, tools, loose_end)
        if not self._takes_an_end(cursor):
            raise cursor.run_out() if cursor.is_at_the_end() else NoCallError
        return found

    def _takes_an_end(self, cursor: Cursor) -> bool:
        ends = self.tags.ends if self.tags else ()
        return any(form.take(cursor) is not None for form in ends)
