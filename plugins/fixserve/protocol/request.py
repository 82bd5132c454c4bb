"""A request, and the dialect that its route speaks."""

from dataclasses import dataclass, field

from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.openai import Chat, Completions
from fixserve.protocol.paths import Body
from fixserve.protocol.responses import Responses

_BY_ROUTE: dict[str, Dialect] = {"/chat/completions": Chat(), "/completions": Completions()}
_BY_ROUTE |= {"/messages": Anthropic(), "/responses": Responses()}
PLAIN = Dialect()


def dialect_of(route: str) -> Dialect:
    """By the routes of the APIs themselves. A server may have others."""
    return next((dialect for end, dialect in _BY_ROUTE.items() if route.endswith(end)), PLAIN)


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
        return Request(self.path, body, self.dialect)

    @property
    def is_chat(self) -> bool:
        return self.dialect.is_chat

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def limit(self) -> int | None:
        """The most tokens that its reply may have."""
        return self.dialect.limit(self.body)
