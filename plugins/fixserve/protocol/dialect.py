"""Defines what fixserve has to know of an API, to read its requests and its replies."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from fixserve.errors import ApiError, ContextFullError
from fixserve.protocol import sse
from fixserve.protocol.events import Error, Event, Usage
from fixserve.protocol.paths import Body, Path, at, replaced

# Each is the place of a schema, with the name of its tool, or None for the reply's own.
Schemas = Iterator[tuple[str | None, Path]]


class Dialect:
    """An API. This one generates no text, as for embeddings, and has OpenAI's errors.

    `limit_names` are the fields that limit a reply, the one that counts first. `counts` says
    where replies tell their "prompt", "cached", "computed", "generated", "reasoning" and "total"
    tokens.
    """

    is_chat: ClassVar[bool] = False
    names_events: ClassVar[bool] = False
    limit_names: ClassVar[Sequence[str]] = ()
    counts: ClassVar[Mapping[Path, str]] = {}

    def limit(self, body: Body) -> int | None:
        """Return the most tokens that a request's reply may have, if it says."""
        given = (body.get(name) for name in self.limit_names)
        limit = next((value for value in given if isinstance(value, (int, float))), -1)
        return int(limit) if 0 <= limit < 2**31 else None

    def limited(self, body: Body, limit: int) -> Body:
        """Return the request with this limit on its reply."""
        names = [name for name in self.limit_names if name in body] or self.limit_names[:1]
        return {**body, **dict.fromkeys(names, limit)}

    def schemas(self, body: Body) -> Schemas:
        """Yield the places at which a request may have a JSON schema."""
        return iter(())

    def as_chat(self, body: Body) -> Body:
        """Return the messages and tools of a chat, as those of a chat completion."""
        return body

    def content(self, reply: Body) -> Iterable[Event]:
        """Return the text, reasoning, calls and finishes in one event, or in a whole reply."""
        return ()

    def usage(self, reply: Body) -> Usage | None:
        """Return the token counts in one event, or in a whole reply."""
        told = {}
        for path, kind in self.counts.items():
            if (count := _count(reply, path)) is not None:
                told[kind] = count
        if not told:
            return None
        if "computed" in told:
            told.setdefault("prompt", told["computed"] + told.get("cached", 0))
        return Usage(
            told.get("prompt"), told.get("cached"), told.get("generated"), told.get("reasoning")
        )

    def shifted(self, reply: Body, prompt: int = 0, cached: int = 0, generated: int = 0) -> Body:
        """Return the reply with these numbers added to its token counts."""
        changes = {
            "prompt": prompt,
            "cached": cached,
            "generated": generated,
            "computed": prompt - cached,
            "total": prompt + generated,
        }
        for path, kind in self.counts.items():
            count = _count(reply, path)
            if changes.get(kind) and count is not None:
                reply = replaced(reply, path, max(count + changes[kind], 0))
        return reply

    def error(self, reply: Body) -> Error:
        """Return the error in a reply that is known to be one."""
        found = reply.get("error") or at(reply, ("response", "error")) or reply
        if not isinstance(found, Mapping):
            return Error(str(found))
        code = found.get("code")
        return Error(str(found.get("message", "")), code if isinstance(code, str) else None)

    def error_body(self, error: ApiError) -> dict[str, Any]:
        """Return the whole reply that tells of this error."""
        return error.body()

    def error_event(self, error: ApiError) -> bytes:
        """Return the event that ends a stream with this error."""
        return self.encode(self.error_body(error))

    def encode(self, event: Body) -> bytes:
        """Return an object as an event of this API's streams."""
        return sse.encode(event, named=self.names_events)


def error_told_by(reply: Body, status: int) -> ApiError:
    """Return the error of a server's reply, to be said again in another API or in a stream."""
    error = Dialect().error({"error": reply.get("detail"), **reply})
    message = error.message or f"The server answered {status}. Its log may say why."
    if context_full := ContextFullError.told_by(message):
        return context_full
    param = at(reply, ("error", "param"))
    return ApiError(message, status=status if status >= 400 else 500, param=param, code=error.code)


def _count(reply: Body, path: Path) -> int | None:
    count = at(reply, path) if path[0] in reply else None
    return count if type(count) is int and count >= 0 else None
