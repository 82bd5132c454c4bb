"""A request on its way from the client to the child."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fixserve.gateway.json_bodies import JsonBody
from fixserve.gateway.model import LoadedModel
from fixserve.gateway.state import State
from fixserve.protocol.chunk import Chunk, Head, Headers
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.openai import Chat
from fixserve.protocol.paths import Body
from fixserve.protocol.request import Request, dialect_of
from fixserve.protocol.translation import ReplyWriter

CREDENTIALS = ("authorization", "x-api-key")


@dataclass(eq=False)
class RequestState:
    """Holds what stays the same over all steps and all attempts of a request."""

    number: int
    # Two requests with the same route and the same body have the same fingerprint.
    fingerprint: bytes = b""
    json: JsonBody = field(default_factory=JsonBody)
    dialect_of: Callable[[str], Dialect] = dialect_of
    # Nothing of a private request may be written to disk.
    is_private: bool = False
    # This writes the client's API, if the edge has translated the request.
    writer: ReplyWriter | None = None
    # This is given a copy of each event that the client gets.
    on_write: Callable[[bytes], None] | None = None
    # The steps were chosen for this model. During an attempt, no other may get the request.
    model: LoadedModel | None = None
    is_in_attempt: bool = False
    # This counts the events that the attempts have delivered.
    delivered: int = 0
    # This holds the latest attempt that has reached the child.
    sent: list["GatewayRequest"] = field(default_factory=list)
    steps_taken: list[str] = field(default_factory=list)
    of_steps: State = field(default_factory=State)


@dataclass(frozen=True, eq=False)
class GatewayRequest:
    """A request as one step sees it. A step that changes it passes on a copy.

    `target` goes to the child, and `route` is its plain path. Of a very large request, `body`
    holds only the small fields and `bulk` the text of the others. `large_fields` is that text
    parsed, once a step has needed it. An upload is all `bulk`.
    """

    state: RequestState
    target: str
    route: str
    headers: Headers
    body: Body
    bulk: Sequence[bytes] = ()
    large_fields: Body | None = None
    is_upload: bool = False

    @cached_property
    def dialect(self) -> Dialect:
        return self.state.dialect_of(self.route)

    @cached_property
    def data(self) -> bytes:
        """Return `body` as JSON."""
        return b"" if self.is_upload else self.state.json.encode(self.body)

    @property
    def is_chat(self) -> bool:
        """Return whether it is a chat completion, as the edge makes of every API's chat."""
        return isinstance(self.dialect, Chat)

    @property
    def streams(self) -> bool:
        """Return whether it asks for a stream."""
        return bool(self.body.get("stream"))

    @property
    def limit(self) -> int | None:
        """Return the most tokens that its reply may have, if it says."""
        return self.dialect.limit(self.body)

    def for_hooks(self) -> Request:
        """Return it as hooks see a request, in the gateway and inside a server alike."""
        return Request(self.route, self.body, self.dialect)

    def chunk(self, data: bytes, head: Head | None = None) -> Chunk:
        """Return these bytes as a piece of its reply."""
        return Chunk.of(data, self.dialect, head)

    def payload(self) -> Sequence[bytes]:
        """Return the body that the child gets, in pieces."""
        if self.is_upload:
            return self.bulk
        if not self.bulk:
            return [self.data]
        separator = b"," if self.body else b""
        return [self.data[:-1] + separator, *self.bulk]

    def with_body(self, body: Body) -> "GatewayRequest":
        """Return it with another body."""
        return replace(self, body=body)

    def with_fields(self, **fields: object) -> "GatewayRequest":
        """Return it with these fields set."""
        return replace(self, body={**self.body, **fields})

    def as_another(self) -> "GatewayRequest":
        """Return it as a further request of the same client, of which no step knows anything."""
        return replace(self, state=replace(self.state, delivered=0, of_steps=State()))


@dataclass(frozen=True)
class PassingRequest:
    """A request that computes nothing. `cors` are the headers that the server gives its origin."""

    method: str
    route: str
    query: Mapping[str, str]
    headers: Headers
    cors: Headers
