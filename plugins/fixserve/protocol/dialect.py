"""What fixserve has to know of an API."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from fixserve.errors import ApiError
from fixserve.protocol.events import Error, Event, Usage
from fixserve.protocol.paths import Body, Path, at, replaced
from fixserve.protocol.sse import encode

# The place of a schema, with the name of its tool, or None for the reply's own.
Schemas = Iterator[tuple[str | None, Path]]


class Dialect:
    """An API. This one generates no text, as for embeddings, and has OpenAI's errors.

    `limit_names` are the fields that limit a reply, the one that counts first. `counts` says
    where replies tell their "prompt", "cached", "computed", "generated" and "total" tokens.
    """

    is_chat: ClassVar[bool] = False
    names_events: ClassVar[bool] = False
    limit_names: ClassVar[Sequence[str]] = ()
    counts: ClassVar[Mapping[Path, str]] = {}

    def limit(self, body: Body) -> int | None:
        given = (body.get(name) for name in self.limit_names)
        limit = next((value for value in given if isinstance(value, (int, float))), -1)
        return int(limit) if 0 <= limit < 2**31 else None

    def limited(self, body: Body, limit: int) -> Body:
        names = [name for name in self.limit_names if name in body] or self.limit_names[:1]
        return {**body, **dict.fromkeys(names, limit)}

    def schemas(self, body: Body) -> Schemas:
        return iter(())

    def as_chat(self, body: Body) -> Body:
        """The messages and tools of a chat in any dialect, in that of OpenAI's chat."""
        return body

    def with_messages(self, body: Body, messages: Sequence[Body]) -> Body:
        """The chat with another history, which is given as `as_chat` would give it."""
        return {**body, "messages": messages}

    def prefilled(self, body: Body, reasoning: str, content: str) -> Body | None:
        """A chat with the start of its reply, if the dialect can say that."""
        return None

    def content(self, reply: Body) -> Iterable[Event]:
        """The text, reasoning, calls and finishes in one event, or in a whole reply."""
        return ()

    def written(
        self, body: Body, seen: Sequence[Body], text: str, usage: Usage, cut: bool
    ) -> list[bytes] | None:
        """A reply of plain text, or the end of a stream that began with the events `seen`."""
        return None

    def usage(self, reply: Body) -> Usage | None:
        found = ((kind, _count(reply, path)) for path, kind in self.counts.items())
        if not (told := {kind: count for kind, count in found if count >= 0}):
            return None
        if "computed" in told:
            told.setdefault("prompt", told["computed"] + told.get("cached", 0))
        return Usage(told.get("prompt"), told.get("cached"), told.get("generated"))

    def shifted(self, reply: Body, prompt: int = 0, cached: int = 0, generated: int = 0) -> Body:
        """The reply with these added to its counts."""
        changes = {"prompt": prompt, "cached": cached, "generated": generated}
        changes |= {"computed": prompt - cached, "total": prompt + generated}
        for path, kind in self.counts.items():
            if changes[kind] and (count := _count(reply, path)) >= 0:
                reply = replaced(reply, path, max(count + changes[kind], 0))
        return reply

    def error(self, reply: Body) -> Error:
        """In a reply that is known to be one."""
        found = reply.get("error") or at(reply, ("response", "error")) or reply
        if not isinstance(found, Mapping):
            return Error(str(found))
        code = found.get("code")
        return Error(str(found.get("message", "")), code if isinstance(code, str) else None)

    def error_body(self, error: ApiError) -> dict[str, Any]:
        return error.body()

    def error_event(self, error: ApiError) -> bytes:
        return self.encode(self.error_body(error))

    def encode(self, event: Body) -> bytes:
        return encode(dict(event), named=self.names_events)


def _count(reply: Body, path: Path) -> int:
    count = at(reply, path) if path[0] in reply else None
    return count if type(count) is int else -1
