"""Keeps the journal in the gateway, with what a Python child reports to it."""

import asyncio
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.gateway.backend import Backend
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.client import Client
from fixserve.gateway.request import GatewayRequest, RequestState
from fixserve.journal.comparing import Conversations
from fixserve.journal.entries import JOURNAL
from fixserve.journal.entry import Entry, Run
from fixserve.journal.failures import failure_of
from fixserve.journal.reporting import PIPE_NAME, note_error, working_on
from fixserve.journal.snapshot import ROUTES
from fixserve.records import log_failure

# Under this key, an aiohttp request says that it has an entry.
_HAS_ENTRY = "has entry"
# A browser asks for this by itself.
_ICON = "/favicon.ico"
# A miss of these kinds may yet turn out to be the template's doing.
_UNEXPLAINED = ("unknown", "unfinished")


class Journaling:
    """Gives each request that generates an entry in the journal."""

    def __init__(self, child: ChildClient, backend: Backend) -> None:
        self._child = child
        self._backend = backend
        self._conversations = Conversations()
        self._questions: set[asyncio.Future[None]] = set()
        self._pipe = -1
        self._unfinished_line = b""
        if folder := child.supervisor.folder:
            child.supervisor.before_start.append(partial(self._make_pipe, folder / PIPE_NAME))

    def expect_entry(self, http: web.BaseRequest, request: GatewayRequest) -> None:
        """Note whether `entry_for` will tell of this request, so that `note_refusal` does not."""
        http[_HAS_ENTRY] = bool(request.dialect.limit_names)

    @contextmanager
    def entry_for(self, request: GatewayRequest, client: Client) -> Iterator[None]:
        """Keep a request's entry open while it is answered."""
        if not request.dialect.limit_names:  # it generates nothing
            try:
                yield
            finally:
                request.state.sent.clear()
            return
        entry = JOURNAL.begin(request.route, request.body.get("model"), request.state.number)
        status = None
        try:
            with working_on.set(entry.number):
                yield
        except ApiError as error:
            status = error.status
            note_error(entry.number, error)
            raise
        finally:
            self._read_pipe()
            status = status or client.status
            if status and status >= 400 and entry.failure is None:
                entry.failure = failure_of(ApiError("", status=status))
            JOURNAL.end(entry, status)
            entry.run = Run(self._child.supervisor.restarts, self._child.supervisor.sleeps)
            # Its reply goes out first.
            asyncio.get_running_loop().call_soon(self._compare, entry, request)

    def note_refusal(self, http: web.BaseRequest, route: str, error: ApiError) -> None:
        """Add a failed request to the journal, unless it has an entry already."""
        is_a_poll = route in (*ROUTES, *self._backend.health_routes, _ICON)
        # A client that waits for the model to load has not failed.
        is_a_poll = is_a_poll or (error.status == 503 and route in self._backend.polled_routes)
        if not (is_a_poll or http.method in ("HEAD", "OPTIONS") or http.get(_HAS_ENTRY)):
            JOURNAL.add_refusal(http.path, error.status, failure_of(error))

    def note_status(self, http: web.BaseRequest, route: str, status: int) -> None:
        """Do what `note_refusal` does, for a reply of which only the status is known."""
        if status >= 400:
            self.note_refusal(http, route, ApiError("", status=status))

    def _compare(self, entry: Entry, request: GatewayRequest) -> None:
        """Compare a request as the child got it, since a fix may have taken a change out."""
        if not request.state.sent:
            return
        sent = request.state.sent.pop()
        if sent.bulk:
            return
        size = len(sent.data)
        # It is kept for a while, so it must not hold all that the steps have noted of it.
        sent = replace(sent, state=RequestState(entry.number, dialect_of=request.state.dialect_of))
        earlier = self._conversations.compare(entry, sent.for_hooks(), size, sent)
        if isinstance(earlier, GatewayRequest) and entry.miss and entry.miss.kind in _UNEXPLAINED:
            question = asyncio.ensure_future(self._explain(entry, earlier, sent))
            self._questions.add(question)
            question.add_done_callback(self._questions.discard)

    async def _explain(
        self, entry: Entry, earlier: GatewayRequest, request: GatewayRequest
    ) -> None:
        """Ask the backend what a server that cannot report has done with a prompt."""
        others_came = bool(entry.earlier and entry.earlier.is_followed_by_others)
        try:
            asked = self._backend.explain_miss(self._child, earlier, request, others_came)
            entry.explain_loss(await asked)
        except ApiError:  # the gateway is shutting down
            pass
        except Exception as error:
            log_failure("comparing two prompts", error)

    def _make_pipe(self, path: Path) -> None:
        """Give the next child a new pipe, since the last one's name may have been swept."""
        loop = asyncio.get_running_loop()
        if self._pipe >= 0:
            self._read_pipe()
            loop.remove_reader(self._pipe)
            os.close(self._pipe)
        path.unlink(missing_ok=True)
        os.mkfifo(path, 0o600)
        self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._unfinished_line = b""
        loop.add_reader(self._pipe, self._read_pipe)

    def _read_pipe(self) -> None:
        with suppress(OSError):
            data = self._unfinished_line + os.read(self._pipe, 2**16)
            *lines, self._unfinished_line = data.split(b"\n")
            for line in lines:
                JOURNAL.learn(*json.loads(line))
