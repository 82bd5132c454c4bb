"""A request, and the dialect that its route speaks."""

from dataclasses import dataclass, field

from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.openai import Chat, Completions
from fixserve.protocol.paths import Body
from fixserve.protocol.responses import Responses

PLAIN = Dialect()
_BY_END_OF_ROUTE: dict[str, Dialect] = {
    "/chat/completions": Chat(),
    "/completions": Completions(),
    "/messages": Anthropic(),
    "/responses": Responses(),
}


def dialect_of(route: str) -> Dialect:
    """Return the dialect of one of the APIs' own routes. A server may have others."""
    found = (dialect for end, dialect in _BY_END_OF_ROUTE.items() if route.endswith(end))
    return next(found, PLAIN)


@dataclass(frozen=True)
class Request:
    """A request's route and its parsed body, with the fields that all dialects have."""

    path: str
    body: Body
    dialect: Dialect = field(default=PLAIN, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.dialect is PLAIN:
            object.__setattr__(self, "dialect", dialect_of(self.path))

    def with_body(self, body: Body) -> "Request":
        """Return the same request with another body."""
        return Request(self.path, body, self.dialect)

    @property
    def is_chat(self) -> bool:
        """Return whether it has a history of messages, and not a plain prompt."""
        return self.dialect.is_chat

    @property
    def streams(self) -> bool:
        """Return whether it asks for a stream."""
        return bool(self.body.get("stream"))

    @property
    def limit(self) -> int | None:
        """Return the most tokens that its reply may have, if it says."""
        return self.dialect.limit(self.body)
