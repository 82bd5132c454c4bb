"""Lets layers remember what clients set through the server's API, to set it after a restart."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from aiohttp import web

from fixserve.errors import ApiError
from fixserve.gateway.child_client import ChildClient, end_to_end, target_of
from fixserve.gateway.child_process import QUESTION
from fixserve.gateway.request import CREDENTIALS
from fixserve.gateway.steps import AttemptInterruptedError
from fixserve.protocol.chunk import Headers


@dataclass(frozen=True)
class ApiChange:
    """A request that has changed the server's state, with its credentials and the reply's body."""

    method: str
    route: str
    headers: Headers
    data: bytes
    reply: bytes

    async def send_again(self, child: ChildClient, body: object) -> int:
        """Send `body` as this request was sent. Return the status, or 0 if the server has died."""
        headers = [*self.headers, ("Content-Type", "application/json")]
        target = child.backend.prefix + self.route
        data = json.dumps(body).encode()
        try:
            async with child.open(self.method, target, headers, data, QUESTION) as answer:
                return answer.status
        except (ApiError, AttemptInterruptedError):
            return 0

    def lost(self) -> ApiError:
        """Return the error for requests to a server that has refused to take this change again."""
        message = (
            f"The server was restarted, and refused what {self.method} {self.route} had set. "
            "Send that request again."
        )
        return ApiError(message, status=503, code="setting_lost")


Listener = Callable[[ApiChange], Awaitable[None]]


class ApiChanges:
    """Passes on the requests that change the server's state, and tells of those that succeed."""

    def __init__(self, child: ChildClient) -> None:
        self._child = child
        # One at a time, so that the listeners hear of changes in the order that the server did.
        self._lock = asyncio.Lock()
        self._running: set[asyncio.Future[web.Response]] = set()

    async def pass_on(
        self, request: web.BaseRequest, route: str, data: bytes, listeners: Sequence[Listener]
    ) -> web.Response:
        """Return the server's reply. The listeners are told even if the client leaves first."""
        work = asyncio.ensure_future(self._change(request, route, data, listeners))
        self._running.add(work)
        work.add_done_callback(self._running.discard)
        return await asyncio.shield(work)

    async def _change(
        self, request: web.BaseRequest, route: str, data: bytes, listeners: Sequence[Listener]
    ) -> web.Response:
        not_passed_on = ("content-length", "content-encoding", "expect", "accept-encoding")
        headers = end_to_end(request.headers, *not_passed_on)
        async with self._lock:
            try:
                async with self._child.open(
                    request.method, target_of(request), headers, data
                ) as answer:
                    reply = await answer.read()
            except AttemptInterruptedError as why:
                message = f"No reply came, because {why}. Send the request again."
                raise ApiError(message, status=503, code="server_unavailable") from None
            if answer.status == 200:
                credentials = [pair for pair in headers if pair[0].lower() in CREDENTIALS]
                change = ApiChange(request.method, route, credentials, data, reply)
                for listener in listeners:
                    await listener(change)
        own = end_to_end(answer.headers, "content-length")
        return web.Response(status=answer.status, headers=own, body=reply)
