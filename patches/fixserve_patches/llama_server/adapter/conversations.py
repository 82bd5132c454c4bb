"""Streams that name a conversation, which another request can stop or read again.

The server knows such a stream only once it has got the request. Until then the gateway may hold
it: while a model loads, the server restarts, the KV cache is full or a prompt is sent in parts.
"""

import asyncio
import re
from dataclasses import dataclass

from fixserve import ApiError
from fixserve.gateway.backend import Call, ChildClient, Head, Layer, PassingRequest, Relay, Sink
from fixserve.protocol.paths import at
from fixserve_patches.llama_server.adapter import router

_POLL_SECONDS = 0.2
_READY = (None, "loaded", "sleeping")


def conversation_of(call: Call) -> str:
    """Returns the id of the conversation that a stream names, or an empty string."""
    named = (value for name, value in call.headers if name.lower() == "x-conversation-id")
    return next(named, "") if call.request.streams else ""


@dataclass
class _Stream:
    call: Call
    work: "asyncio.Future[None]"


class _NoteBeginning(Sink):
    has_begun = False

    async def begin(self, head: Head) -> None:
        self.has_begun = True
        await self.onward.begin(head)


class Conversations(Layer):
    """Answers for the server as long as a stream has not reached it.

    `are_kept` says whether this build has such streams, and is None until that is known.
    """

    before_admission = True
    watched_routes = re.compile("/v1/stream")

    def __init__(self, link: ChildClient) -> None:
        super().__init__(link, "")
        self.are_kept: bool | None = None
        self._streams: dict[str, _Stream] = {}

    async def find_out_if_kept(self, call: Call) -> None:
        if self.are_kept is None:
            status, _ = await self.link.probe("/v1/streams/lookup", call.headers, {})
            if 0 < status < 500:
                self.are_kept = status not in (404, 405)

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        name = conversation_of(call)
        if not name or self.are_kept is False:
            await onward(call, sink)
            return
        if self.are_kept and name in self._streams:  # the server keeps only the latest too
            self._streams[name].work.cancel()
        reply = _NoteBeginning(sink)
        stream = _Stream(call, asyncio.ensure_future(onward(call, reply)))
        self._streams[name] = stream
        try:
            await asyncio.wait([stream.work])
        finally:
            stream.work.cancel()
            if self._streams.get(name) is stream:
                del self._streams[name]
        if not stream.work.cancelled():
            stream.work.result()
        elif not (reply.has_begun and call.state.delivered):
            message = "The request was cancelled by a stop before its reply had begun."
            raise ApiError(message, status=400, code="request_cancelled")

    async def before_passing(self, request: PassingRequest) -> None:
        stream = self._streams.get(request.query.get("conv_id", ""))
        if stream is None or self.are_kept is False:
            return
        if request.method == "DELETE":
            stream.work.cancel()
        elif request.method == "GET":
            await self._wait_until_sent(stream)

    async def _wait_until_sent(self, stream: _Stream) -> None:
        while not (stream.call.state.sent or stream.work.done()):
            if await self._is_loading(stream.call):
                message = "The model of this stream is loading. Try again shortly."
                raise ApiError(message, status=503, code="server_unavailable")
            await asyncio.wait([stream.work], timeout=_POLL_SECONDS)

    async def _is_loading(self, call: Call) -> bool:
        if not self.link.supervisor.is_ready:
            return True
        entry = await router.entry_of(self.link, call.headers, str(call.body.get("model")))
        return at(entry, ("status", "value")) not in _READY
