"""Keeps the journal in the gateway, with what a Python child reports to it."""

import asyncio
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from fixserve.errors import ApiError
from fixserve.gateway.backend import Backend
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.client import Client
from fixserve.gateway.request import GatewayRequest, RequestState
from fixserve.journal.comparing import Conversations
from fixserve.journal.entries import JOURNAL, Entry
from fixserve.journal.reporting import PIPE_NAME, working_on
from fixserve.records import log_failure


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
            raise
        finally:
            self._read_pipe()
            JOURNAL.end(entry, status or client.status)
            entry.run = self._child.supervisor.restarts
            # Its reply goes out first.
            asyncio.get_running_loop().call_soon(self._compare, entry, request)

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
        if isinstance(earlier, GatewayRequest) and entry.miss and entry.miss.kind == "evicted":
            question = asyncio.ensure_future(self._compare_tokens(entry, earlier, sent))
            self._questions.add(question)
            question.add_done_callback(self._questions.discard)

    async def _compare_tokens(
        self, entry: Entry, earlier: GatewayRequest, request: GatewayRequest
    ) -> None:
        """Find out whether the template is at fault for a miss."""
        try:
            shared = await self._backend.shared_tokens(self._child, earlier, request)
            if shared is not None:
                entry.learn({"shared": shared})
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
