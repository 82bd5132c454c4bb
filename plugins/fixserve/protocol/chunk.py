"""A piece of a reply, which is parsed at most once, and only if a fix asks what it says."""

import json
from collections.abc import Callable
from typing import Any

from fixserve.protocol.dialect import Dialect
from fixserve.protocol.events import Error, Event, Usage
from fixserve.protocol.paths import Body, objects_in
from fixserve.protocol.sse import DONE, data_of, encode

LARGE_BYTES = 2**18
# Every server names an error first.
_ERROR_WITHIN = 48


class Chunk(bytes):
    """A whole reply or one server-sent event, as the bytes that it came as."""

    dialect: Dialect
    _parsed: Any = None

    @staticmethod
    def of(data: bytes, dialect: Dialect) -> "Chunk":
        if isinstance(data, Chunk):
            return data
        chunk = Chunk(data)
        chunk.dialect = dialect
        return chunk

    @property
    def is_large(self) -> bool:
        """Whether parsing it would hold up an event loop."""
        return len(self) > LARGE_BYTES

    @property
    def is_whole(self) -> bool:
        return self.startswith((b"{", b"["))

    @property
    def is_done(self) -> bool:
        """Whether it is the mark that ends a stream in OpenAI's dialects."""
        return self.startswith(DONE.rstrip())

    @property
    def json(self) -> dict[str, Any]:
        """Its object, or an empty one. It is shared, so change it only through `edited`."""
        return next(reversed(self._objects()), {})

    @property
    def content(self) -> list[Event]:
        """Its text, reasoning, tool calls and finishes."""
        return [event for reply in self._objects() for event in self.dialect.content(reply)]

    @property
    def events(self) -> list[Event]:
        return [error] if (error := self.error) else [*self.content, *filter(None, [self.usage])]

    @property
    def usage(self) -> Usage | None:
        if self.find(b"tokens") < 0 and self.find(b'"timings"') < 0:
            return None
        if self.is_large and self._parsed is None:
            return self.dialect.usage(next(reversed(_as_list(self._parse(_no_logprobs))), {}))
        return self.dialect.usage(self.json)

    @property
    def error(self) -> Error | None:
        is_named = self.startswith((b"event: error", b"event: response.failed"))
        if is_named or (self.find(b'"error"', 0, _ERROR_WITHIN) >= 0 and self.json.get("error")):
            return self.dialect.error(self.json)
        return None

    def edited(self, edit: Callable[[Body], Body]) -> "Chunk":
        """With `edit` applied to its object. If that returns the same one, so does this."""
        before = self._objects()
        after = [edit(reply) for reply in before]
        if all(new is old for new, old in zip(after, before, strict=True)):
            return self
        if not self.is_whole:
            return Chunk.of(encode(dict(after[0]), named=self.startswith(b"event:")), self.dialect)
        value = after if isinstance(self._parsed, list) else after[0]
        text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        return Chunk.of(text.encode(errors="backslashreplace"), self.dialect)

    def _objects(self) -> list[dict[str, Any]]:
        """A whole reply to several prompts may be a list."""
        if self._parsed is None:
            # A hook in Python lets the event loop run while a thread parses.
            self._parsed = self._parse((lambda entry: entry) if self.is_large else None)
        return _as_list(self._parsed)

    def _parse(self, hook: Callable[[dict[str, Any]], object] | None) -> Any:
        try:
            return json.loads(self if self.is_whole else data_of(self), object_hook=hook)
        except (ValueError, RecursionError):
            return ()


def _as_list(parsed: object) -> list[dict[str, Any]]:
    return [parsed] if isinstance(parsed, dict) else objects_in(parsed)


def _no_logprobs(entry: dict[str, Any]) -> object:
    """They are most of a large reply, and would take ten times its memory."""
    return None if "logprob" in entry or "prob" in entry else entry
