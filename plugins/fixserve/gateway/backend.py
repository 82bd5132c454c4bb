"""What a plugin tells the gateway: how its server is run, and what its fixes do on the way.

The types that a backend or a layer works with can be imported from here too.
"""

import re
from collections.abc import Awaitable, Collection, Mapping, Sequence
from typing import ClassVar, cast

from fixserve.errors import ApiError
from fixserve.gateway.api_state import ApiChange
from fixserve.gateway.bodies import off_loop, whole_body, with_whole_body
from fixserve.gateway.call import (
    Call,
    Head,
    Headers,
    InterruptedCallError,
    PassingRequest,
    Relay,
    Sink,
)
from fixserve.gateway.child import Child
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.launcher import LOOPBACK, Address, Launcher, port_number
from fixserve.gateway.retrying_response import RetryingResponse
from fixserve.journal.snapshot import STATUS_PATH
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.paths import Body
from fixserve.protocol.request import dialect_of
from fixserve.serving.pipeline import ServerFacts


class Backend(Launcher):
    """A server behind the gateway. The defaults suit one with OpenAI's routes, in Python."""

    # Matches the errors after which the server may be unable to compute at all.
    compute_error: ClassVar[re.Pattern[bytes] | None] = None
    # Whether SIGINT ends it even in a script's background job, which starts with that ignored.
    catches_interrupt: ClassVar[bool] = True

    def dialect(self, route: str) -> Dialect:
        return dialect_of(route)

    async def check_host(self, link: ChildClient, host: str, *, wait: bool) -> None:
        """Raises ApiError for a `Host` that the server would refuse on a loopback address."""

    def computes(self, route: str) -> bool:
        """Whether a POST to this route only computes, so that it may be sent again."""
        return route.endswith(("/completions", "/embeddings"))

    async def has_route(self, link: ChildClient, route: str) -> bool:
        """Whether the server itself takes a POST there. It is asked once, with an empty body."""
        while route not in (child := await link.supervisor.ready()).routes:
            status, _ = await link.probe(route, [], {})
            if status in (429, 503):  # it is busy, so this tells nothing for later
                return True
            if status or not child.ended.done():
                child.routes[route] = status not in (404, 405)
        return child.routes[route]

    async def progress(self, link: ChildClient, headers: Headers) -> object:
        """A value that changes with each step of the model.

        None if the model is not at work, or if that cannot be told. The server is then left alone.
        """
        child = await link.supervisor.ready()
        return child.progress and child.progress.read()

    async def shared_tokens(self, link: ChildClient, earlier: Call, call: Call) -> int | None:
        """The length of the start that their prompts share, unless the server tells it itself."""
        return None

    async def watch_prefills(self, link: ChildClient, headers: Headers) -> None:
        """Somebody looks at the status. A server that cannot tell the journal itself is asked."""

    def smallest_requests(self, call: Call) -> Sequence[tuple[str, Mapping[str, object]]]:
        """Routes and bodies. Any model that `call` can name serves one of them."""
        return ()

    async def cannot_compute(self, link: ChildClient, call: Call) -> bool:
        """Whether the server fails whatever it is asked, after `call` got a `compute_error`."""
        model = {"model": call.body["model"]} if "model" in call.body else {}
        for route, body in self.smallest_requests(call):
            status, answer = await link.probe(route, call.headers, {**model, **body})
            if status in (0, 200):
                return False
            if self.compute_error and self.compute_error.search(answer):
                return True
        return False

    def own_layers(self, link: ChildClient) -> Sequence["Layer"]:
        """Returns the layers that run whichever fixes are on, inside those of the fixes."""
        return ()

    async def prepare(self, link: ChildClient, call: Call) -> None:
        """Finds out what the other methods need to know about the server, for this call."""

    def outlives_client(self, call: Call) -> bool:
        """Whether the server goes on with a request whose client has left."""
        return False

    async def facts(self, link: ChildClient, call: Call) -> ServerFacts:
        """For the request hooks of a native server."""
        return ServerFacts()

    def delivery(self, link: ChildClient, call: Call, sink: Sink) -> RetryingResponse:
        return RetryingResponse(call, sink)

    def error_event(self, call: Call, error: ApiError) -> bytes:
        return call.dialect.error_event(error)


class Layer:
    """A part of a fix that runs in the gateway, around each request that computes.

    Layers of earlier fixes are outermost. One that is `per_attempt` runs again when a request
    is tried again. `variables` are defaults for the child's environment. A dead child is started
    again only while a layer is on that `restarts_child`. `relay` also gets each POST to
    `added_routes`, which the server may lack, and `edit_read` the JSON of a GET to `read_routes`.

    A layer that runs `before_admission` also surrounds the time in which a request waits for a
    restart, when the server has not yet judged its key. It must not ask the server anything.
    """

    per_attempt: ClassVar[bool] = False
    before_admission: ClassVar[bool] = False
    restarts_child: ClassVar[bool] = False
    variables: ClassVar[Mapping[str, str]] = {}
    added_routes: ClassVar[Collection[str]] = ()
    read_routes: ClassVar[Collection[str]] = ()
    watched_routes: ClassVar[re.Pattern[str] | None] = None

    def __init__(self, link: ChildClient, fix_id: str) -> None:
        self.link = link
        self.fix_id = fix_id

    @property
    def backend(self) -> Backend:
        return cast(Backend, self.link.backend)

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        await onward(call, sink)

    def check_passing(self, method: str, route: str) -> None:
        """Raises ApiError for a request that computes nothing, and must not reach the server."""

    async def before_passing(self, request: PassingRequest) -> None:
        """Sees a request to `watched_routes` whose key the server accepts. ApiError refuses it."""

    def last_work(self) -> Awaitable[None] | None:
        """What has to be done with the child before it gets the signal to stop."""
        return None

    def keeps_changes_to(self, method: str, route: str) -> bool:
        """Return whether such a request sets state in the server that `note_change` must see."""
        return False

    async def note_change(self, change: ApiChange) -> None:
        """Take note of such a request, which the server has accepted."""

    async def after_restart(self) -> None:
        """Prepare a new child. No request reaches it before this has returned."""

    async def edit_read(self, headers: Headers, reply: Body) -> Body:
        return reply
