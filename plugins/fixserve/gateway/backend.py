"""Lets a plugin tell the gateway how its server is run, and what its fixes do on the way."""

import re
from collections.abc import AsyncIterator, Awaitable, Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any, ClassVar, cast

from fixserve.gateway.api_state import ApiChange
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.launcher import Launcher
from fixserve.gateway.model import LoadedModel
from fixserve.gateway.request import GatewayRequest, PassingRequest
from fixserve.gateway.retrying import RetryPlan
from fixserve.gateway.steps import Step
from fixserve.journal.facts import Facts
from fixserve.protocol.chunk import Chunk, Headers
from fixserve.protocol.dialect import Dialect
from fixserve.protocol.paths import Body
from fixserve.protocol.request import dialect_of
from fixserve.serving.pipeline import ServerFacts


class Backend(Launcher):
    """A server behind the gateway. The defaults suit one with OpenAI's routes, in Python."""

    # This matches the errors after which the server may be unable to compute at all.
    compute_error: ClassVar[re.Pattern[bytes] | None] = None
    # A script's background job starts with SIGINT ignored. Some servers catch it all the same.
    catches_interrupt: ClassVar[bool] = True

    def dialect(self, route: str) -> Dialect:
        """Return the dialect that the server speaks on a route."""
        return dialect_of(route)

    def computes(self, route: str) -> bool:
        """Return whether a POST to this route only computes, so that it may be sent again."""
        return route.endswith(("/completions", "/embeddings"))

    async def check_host(self, child: ChildClient, host: str, *, wait: bool) -> None:
        """Raise ApiError for a `Host` that the server would refuse on a loopback address."""

    async def model_for(self, child: ChildClient, request: GatewayRequest) -> LoadedModel:
        """Wait for the server, and return the run of a model that would serve this request."""
        process = await child.supervisor.ready()
        return process.state.get(LoadedModel, lambda: LoadedModel(process))

    def facts(self, model: Any) -> ServerFacts:
        """Return what the request hooks may know of a model that `model_for` has given."""
        return ServerFacts()

    def own_layers(self, child: ChildClient) -> Sequence["Layer"]:
        """Return the layers that run whichever fixes are on, inside those of the fixes."""
        return ()

    async def prepare(self, child: ChildClient, request: GatewayRequest) -> None:
        """Find out what `outlives_client` needs to know about the server, for this request."""

    def outlives_client(self, request: GatewayRequest) -> bool:
        """Return whether the server goes on with a request whose client has left."""
        return False

    def retry_plan(self, child: ChildClient, request: GatewayRequest) -> RetryPlan:
        """Return the way in which a request goes on after an interrupted attempt."""
        return RetryPlan(request)

    async def progress(self, child: ChildClient, headers: Headers) -> object:
        """Return a value that changes with each step of the model.

        It is None if the model is not at work, or if that cannot be told. The server is then left
        alone.
        """
        process = await child.supervisor.ready()
        return process.progress and process.progress.read()

    def smallest_requests(self, request: GatewayRequest) -> Sequence[tuple[str, Body]]:
        """Return routes and bodies, of which any model that `request` can name serves one."""
        return ()

    async def cannot_compute(self, child: ChildClient, request: GatewayRequest) -> bool:
        """Return whether the server fails whatever it is asked, after a `compute_error`."""
        model = {"model": request.body["model"]} if "model" in request.body else {}
        for route, body in self.smallest_requests(request):
            status, answer = await child.probe(route, request.headers, {**model, **body})
            if status in (0, 200):
                return False
            if self.compute_error and self.compute_error.search(answer):
                return True
        return False

    async def explain_miss(
        self,
        child: ChildClient,
        earlier: GatewayRequest,
        request: GatewayRequest,
        others_came: bool,
    ) -> Facts:
        """Return the `shared` and `loss` of a miss, unless the server reports those itself.

        `others_came` says that another conversation was served between the two requests.
        """
        return {}

    async def show_model(self, child: ChildClient, headers: Headers) -> None:
        """Put the model and its default sampling into the status, if the server cannot do so."""

    async def watch_prefills(self, child: ChildClient, headers: Headers) -> None:
        """Tell the journal how far the prefills are, if the server cannot do so itself."""


class Place(Enum):
    """Says where a layer stands in the chain, from the client inward."""

    # The server has not yet judged the request's key, and must not be asked anything.
    BEFORE_ADMISSION = auto()
    # The request is still in the client's API, and its model is not yet known.
    EDGE = auto()
    # From here on every chat is a chat completion. The layer runs once for each request.
    REQUEST = auto()
    # The same, but after all of those. None of them sees how it has the server write a reply.
    AFTER_REQUEST = auto()
    # The layer runs for each attempt, and may let it wait for another process.
    BEFORE_ATTEMPT = auto()
    # The layer runs for each attempt, whose model is settled.
    ATTEMPT = auto()
    # The same, but after all of those, right before the request is sent.
    SENDING = auto()


class Layer(Step):
    """A fix's step in the gateway, and its part in requests that compute nothing.

    Within one `place`, the layers of earlier fixes are outermost. `child` asks the server.
    """

    place: ClassVar[Place] = Place.REQUEST
    # A POST to these routes is relayed, whether or not the server has them.
    added_routes: ClassVar[Collection[str]] = ()
    # The JSON that a GET of these routes gives goes through `edit_read`.
    read_routes: ClassVar[Collection[str]] = ()
    # A request to such a route that computes nothing is shown to `before_passing`.
    watched_routes: ClassVar[re.Pattern[str] | None] = None
    # These are defaults for the child's environment.
    variables: ClassVar[Mapping[str, str]] = {}
    # A dead child is started again only while a layer is on that says so.
    restarts_child: ClassVar[bool] = False
    # A stream that has been silent for this long gets a sign of life.
    keep_alive_seconds: ClassVar[float | None] = None

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        self.child = child
        self.fix_id = fix_id

    @property
    def backend(self) -> Backend:
        return cast(Backend, self.child.backend)

    def applies_to_model(self, model: Any) -> bool:
        """Return whether the step belongs into the chain of a model that `model_for` has given."""
        return True

    async def edit_read(self, headers: Headers, reply: Body) -> Body:
        """Return what the client gets for a GET of one of `read_routes`."""
        return reply

    def check_passing(self, method: str, route: str) -> None:
        """Raise ApiError for a request that computes nothing, and must not reach the server."""

    async def before_passing(self, request: PassingRequest) -> AsyncIterator[Chunk] | None:
        """See a request to `watched_routes` whose key the server accepts.

        Return a reply to answer it, or None to pass it on. ApiError refuses it.
        """
        return None

    def keeps_changes_to(self, method: str, route: str) -> bool:
        """Return whether such a request sets state in the server that `note_change` must see."""
        return False

    async def note_change(self, change: ApiChange) -> None:
        """Take note of such a request, which the server has accepted."""

    async def after_restart(self) -> None:
        """Prepare a new child. No request reaches it before this has returned."""

    def last_work(self) -> Awaitable[None] | None:
        """Return what has to be done with the child before it gets the signal to stop."""
        return None
