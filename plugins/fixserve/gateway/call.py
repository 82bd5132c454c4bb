"""A request on its way to the child, and the sink that its reply comes back through."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fixserve.gateway.child import Child
from fixserve.protocol import sse
from fixserve.protocol.chunk import Chunk
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.request import Request, dialect_of

Headers = list[tuple[str, str]]
CREDENTIALS = ("authorization", "x-api-key")


@dataclass(eq=False)
class RequestState:
    """What stays the same over all attempts at a request. Layers keep their state in `notes`.

    `delivered` counts the events that its client has, and `child` got its latest attempt. `cors`
    are the headers that the server gives its origin. `sent` holds the latest attempt. Nothing of
    a request that `is_private` may be written to disk. While `only_child` is set, the attempt is
    interrupted rather than sent to a later child.
    """

    number: int
    fingerprint: bytes
    notes: dict[str, Any] = field(default_factory=dict)
    delivered: int = 0
    child: Child | None = None
    dialect_of: Callable[[str], Dialect] = dialect_of
    cors: Headers = field(default_factory=list)
    sent: list["Call"] = field(default_factory=list)
    is_private: bool = False
    only_child: Child | None = None


@dataclass(frozen=True, eq=False)
class Call:
    """One attempt at a request. `target` goes to the child, and `route` is its plain path.

    `body` is `data` parsed. Of a very large request they hold only the small fields, and `bulk`
    the rest of its text. An upload is all `bulk`. `large_fields` is `bulk` parsed, once a layer has
    needed that.
    """

    errand: RequestState
    target: str
    route: str
    headers: Headers
    data: bytes
    body: Mapping[str, Any]
    bulk: Sequence[bytes] = ()
    large_fields: Mapping[str, Any] | None = None

    @property
    def state(self) -> RequestState:
        """`errand` is the name under which plugins know it."""
        return self.errand

    @cached_property
    def dialect(self) -> Dialect:
        return self.state.dialect_of(self.route)

    @property
    def request(self) -> Request:
        return Request(self.route, self.body, self.dialect)

    def chunk(self, data: bytes) -> Chunk:
        """What a sink was given of the reply. All layers share its parsing."""
        return Chunk.of(data, self.dialect)

    def payload(self) -> Sequence[bytes]:
        """The body that the child gets, in pieces."""
        if not (self.bulk and self.data):
            return self.bulk or [self.data]
        return [self.data[:-1] + b"," * bool(self.body), *self.bulk]

    def with_body(self, body: Mapping[str, Any]) -> "Call":
        return replace(self, body=body, data=json.dumps(body).encode())

    def with_field(self, name: str, value: object) -> "Call":
        """As `with_body`, but it spares encoding a long prompt again."""
        body = {**self.body, name: value}
        if name in self.body or not self.body or not self.data.startswith(b"{"):
            return self.with_body(body)
        added = json.dumps({name: value}).encode()[:-1]
        return replace(self, body=body, data=b"%s,%s" % (added, self.data[1:]))


@dataclass(frozen=True)
class PassingRequest:
    """A request that computes nothing, and goes to the child as it is."""

    method: str
    route: str
    query: Mapping[str, str]
    headers: Headers


@dataclass(frozen=True)
class Head:
    status: int
    headers: Headers

    @property
    def has_events(self) -> bool:
        """False for a stream of plain bytes, such as speech."""
        kinds = (value for name, value in self.headers if name.lower() == "content-type")
        return next(kinds, sse.CONTENT_TYPE).startswith(sse.CONTENT_TYPE)


class Sink:
    """Takes either one `whole` reply, or `begin` and then each event or piece of a stream.

    This one hands everything on. A layer overrides what it needs to see.
    """

    def __init__(self, onward: "Sink") -> None:
        self.onward = onward

    async def whole(self, head: Head, data: bytes) -> None:
        await self.onward.whole(head, data)

    async def begin(self, head: Head) -> None:
        await self.onward.begin(head)

    async def event(self, data: bytes) -> None:
        await self.onward.event(data)


Relay = Callable[[Call, Sink], Awaitable[None]]


class InterruptedCallError(Exception):
    """This attempt is over, through no fault of the client. The gateway tries again."""

    # Whether the request may have brought it about, so that trying forever would be wrong.
    counts = True
