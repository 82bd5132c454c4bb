"""Keeps the journal in the gateway, with what a Python child tells it."""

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
from fixserve.gateway.call import Call, RequestState
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.client import Client
from fixserve.journal.comparing import Conversations
from fixserve.journal.entries import JOURNAL, Entry
from fixserve.journal.reporting import PIPE_NAME, working_on
from fixserve.records import log_failure


class Journaling:
    def __init__(self, link: ChildClient, backend: Backend) -> None:
        self._link, self._backend = link, backend
        self._conversations = Conversations()
        self._asking: set[asyncio.Future[None]] = set()
        self._pipe, self._rest = -1, b""
        if folder := link.supervisor.folder:
            link.supervisor.before_start.append(partial(self._make_pipe, folder / PIPE_NAME))

    def _make_pipe(self, path: Path) -> None:
        """Each child gets a new one, since the last one's name may have been swept."""
        loop = asyncio.get_running_loop()
        if self._pipe >= 0:
            self._listen()
            loop.remove_reader(self._pipe)
            os.close(self._pipe)
        path.unlink(missing_ok=True)
        os.mkfifo(path, 0o600)
        self._pipe, self._rest = os.open(path, os.O_RDWR | os.O_NONBLOCK), b""
        loop.add_reader(self._pipe, self._listen)

    @contextmanager
    def entry_for(self, call: Call, client: Client) -> Iterator[None]:
        if not call.dialect.limit_names:  # it generates nothing
            try:
                yield
            finally:
                call.state.sent.clear()
            return
        entry, status = JOURNAL.begin(call.route, call.body.get("model"), call.state.number), None
        try:
            with working_on.set(entry.number):
                yield
        except ApiError as error:
            status = error.status
            raise
        finally:
            self._listen()
            JOURNAL.end(entry, status or client.status)
            entry.run = self._link.supervisor.restarts
            # Its reply goes out first.
            asyncio.get_running_loop().call_soon(self._compare, entry, call)

    def _compare(self, entry: Entry, call: Call) -> None:
        """As the child got it, since a fix may have taken a change out."""
        if not call.state.sent or (sent := call.state.sent.pop()).bulk:
            return
        # Without all that the fixes have noted of it.
        sent = replace(
            sent, errand=RequestState(entry.number, b"", dialect_of=call.state.dialect_of)
        )
        earlier = self._conversations.compare(entry, sent.request, len(sent.data), sent)
        if isinstance(earlier, Call) and (miss := entry.miss) and miss.kind == "evicted":
            self._asking.add(asked := asyncio.ensure_future(self._ask(entry, earlier, sent)))
            asked.add_done_callback(self._asking.discard)

    async def _ask(self, entry: Entry, earlier: Call, call: Call) -> None:
        """Whether the template is at fault."""
        try:
            if (shared := await self._backend.shared_tokens(self._link, earlier, call)) is not None:
                entry.learn({"shared": shared})
        except ApiError:  # the gateway is shutting down
            pass
        except Exception as error:
            log_failure("comparing two prompts", error)

    def _listen(self) -> None:
        with suppress(OSError):
            *lines, self._rest = (self._rest + os.read(self._pipe, 2**16)).split(b"\n")
            for line in lines:
                JOURNAL.learn(*json.loads(line))
