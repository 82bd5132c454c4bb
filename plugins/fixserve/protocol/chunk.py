"""A piece of a reply, which is parsed at most once, and only if a fix asks what it says."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fixserve.protocol import sse
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.events import Error, Event, Usage
from fixserve.protocol.paths import Body, objects_in

LARGE_BYTES = 2**18
# Every server names an error within this many bytes of its reply's start.
_ERROR_WITHIN = 48
_JSON = "application/json; charset=utf-8"
_HEADERS_OF_A_KIND = ("content-type", "x-accel-buffering")

Headers = list[tuple[str, str]]


@dataclass(frozen=True)
class Head:
    """The status and the headers of a reply."""

    status: int
    headers: Headers
    is_stream: bool = False

    @property
    def has_events(self) -> bool:
        """Return whether server-sent events follow, and not plain bytes such as speech."""
        kinds = (value for name, value in self.headers if name.lower() == "content-type")
        return self.is_stream and next(kinds, sse.CONTENT_TYPE).startswith(sse.CONTENT_TYPE)

    def for_success(self, *, is_stream: bool) -> "Head":
        """Return the head of a successful reply of either kind, with this one's other headers."""
        others = [pair for pair in self.headers if pair[0].lower() not in _HEADERS_OF_A_KIND]
        kind = sse.CONTENT_TYPE if is_stream else _JSON
        return Head(200, [*others, ("Content-Type", kind)], is_stream)


class Chunk(bytes):
    """A whole reply or one server-sent event, as the bytes that it came as.

    In the gateway, the first chunk of a reply has its `head`. For a stream, that chunk is empty.
    """

    dialect: Dialect
    head: Head | None = None
    _parsed: Any = None
    _content: list[Event] | None = None

    @staticmethod
    def of(data: bytes, dialect: Dialect, head: Head | None = None) -> "Chunk":
        """Return these bytes as a chunk. One that is a chunk already keeps what it has parsed."""
        if isinstance(data, Chunk) and head in (None, data.head):
            return data
        chunk = Chunk(data)
        chunk.dialect = dialect
        if head is not None:
            chunk.head = head
        return chunk

    @property
    def status(self) -> int:
        """Return the status of a whole reply. An event of a stream has 200."""
        return self.head.status if self.head else 200

    @property
    def is_large(self) -> bool:
        """Return whether parsing it would hold up an event loop."""
        return len(self) > LARGE_BYTES

    @property
    def is_whole(self) -> bool:
        """Return whether it is a whole reply, and not a part of a stream."""
        return not self.head.is_stream if self.head else self.startswith((b"{", b"["))

    @property
    def has_data(self) -> bool:
        """Return False for the opening of a stream, and for a comment that keeps it alive."""
        return sse.has_data(self) or self.is_whole

    @property
    def is_done(self) -> bool:
        """Return whether it is the mark that ends a stream in OpenAI's dialects."""
        return self.startswith(b"data: [DONE]")

    @property
    def json(self) -> dict[str, Any]:
        """Return its object, or an empty one. That is shared, so change it through `edited`."""
        objects = self._objects()
        return objects[-1] if objects else {}

    @property
    def content(self) -> list[Event]:
        """Return its text, reasoning, tool calls and finishes. The list is shared."""
        if self._content is None:
            replies = self._objects()
            self._content = [event for reply in replies for event in self.dialect.content(reply)]
        return self._content

    @property
    def events(self) -> list[Event]:
        """Return all that it says: its content and its token counts, or else its error."""
        if error := self.error:
            return [error]
        usage = self.usage
        return [*self.content, usage] if usage else list(self.content)

    @property
    def usage(self) -> Usage | None:
        """Return its token counts. A chunk that cannot have any is not parsed."""
        if self.find(b"tokens") < 0 and self.find(b'"timings"') < 0 and self.find(b"_progress") < 0:
            return None
        if self.is_large and self._parsed is None:
            replies = _as_list(self._parse(_without_logprobs))
            return self.dialect.usage(replies[-1]) if replies else None
        return self.dialect.usage(self.json)

    @property
    def error(self) -> Error | None:
        """Return the error that it tells of. A chunk that cannot be one is not parsed."""
        is_named = self.startswith((b"event: error", b"event: response.failed"))
        if is_named or (self.find(b'"error"', 0, _ERROR_WITHIN) >= 0 and self.json.get("error")):
            return self.dialect.error(self.json)
        return None

    def mentions(self, text: bytes) -> bool:
        """Return whether these bytes occur in it. That is far cheaper than parsing it."""
        return self.find(text) >= 0

    def edited(self, edit: Callable[[Body], Body]) -> "Chunk":
        """Return it with `edit` applied to its object. If that stays the same, so does this."""
        before = self._objects()
        after = [edit(reply) for reply in before]
        if all(new is old for new, old in zip(after, before, strict=True)):
            return self
        if self.is_whole:
            data = sse.encode_json(after if isinstance(self._parsed, list) else after[0])
        else:
            data = sse.encode(after[0], named=self.startswith(b"event:"))
        return Chunk.of(data, self.dialect, self.head)

    def _objects(self) -> list[dict[str, Any]]:
        """Return its JSON objects. A whole reply to several prompts may be a list of them."""
        if self._parsed is None:
            # A hook in Python lets the event loop run while a thread parses.
            self._parsed = self._parse(_unchanged if self.is_large else None)
        return _as_list(self._parsed)

    def _parse(self, hook: Callable[[dict[str, Any]], object] | None) -> Any:
        try:
            return json.loads(self if self.is_whole else sse.data_of(self), object_hook=hook)
        except (ValueError, RecursionError):
            return ()


def _as_list(parsed: object) -> list[dict[str, Any]]:
    return [parsed] if isinstance(parsed, dict) else objects_in(parsed)


def _unchanged(entry: dict[str, Any]) -> object:
    return entry


def _without_logprobs(entry: dict[str, Any]) -> object:
    """Drop a token's scores. They are most of a large reply, and take ten times its memory."""
    return None if "logprob" in entry or "prob" in entry else entry
