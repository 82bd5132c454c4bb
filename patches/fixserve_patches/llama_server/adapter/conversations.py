"""Streams that name a conversation, which another request can stop or read again.

The server knows such a stream only once it has got the request. Until then the gateway may hold
it: while a model loads, the server restarts, the KV cache is full or a prompt is sent in parts.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass

from fixserve import ApiError, Chunk
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest, PassingRequest
from fixserve.gateway.steps import CallNext, StoppableReader
from fixserve.protocol.paths import at
from fixserve_patches.llama_server.adapter import router
from fixserve_patches.llama_server.adapter.recordings import Recordings

HEADER = "x-conversation-id"
_LOOKUP = "/v1/streams/lookup"
_POLL_SECONDS = 0.2
_READY = (None, "loaded", "sleeping")


def conversation_of(request: GatewayRequest) -> str:
    """Return the id of the conversation that a stream names, or an empty string."""
    named = (value for name, value in request.headers if name.lower() == HEADER)
    return next(named, "") if request.streams else ""


@dataclass
class _Stream:
    request: GatewayRequest
    reader: StoppableReader


class Conversations(Layer):
    """Answers for the server as long as a stream has not reached it.

    `are_kept` says whether this build has such streams, and is None until that is known.
    """

    place = Place.BEFORE_ADMISSION
    watched_routes = re.compile("/v1/stream")

    def __init__(self, child: ChildClient) -> None:
        super().__init__(child, "")
        self.are_kept: bool | None = None
        self._streams: dict[str, _Stream] = {}
        self._recordings = Recordings()

    async def find_out_if_kept(self, request: GatewayRequest) -> None:
        """Ask the server, unless that is known."""
        if self.are_kept is None:
            status, _ = await self.child.probe(_LOOKUP, request.headers, {})
            if 0 < status < 500:
                self.are_kept = status not in (404, 405)

    def applies_to(self, request: GatewayRequest) -> bool:
        return self.are_kept is not False and bool(conversation_of(request))

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        name = conversation_of(request)
        if self.are_kept and name in self._streams:  # the server keeps only the latest too
            self._streams[name].reader.stop()
        self._recordings.forget(name)
        # The server keeps the chat's stream, and not the one that the edge makes of it.
        recording = None if request.is_chat else self._recordings.begin(name, request)
        stream = _Stream(request, StoppableReader(call_next(request)))
        self._streams[name] = stream
        has_sent_an_event = False
        try:
            async for chunk in stream.reader:
                has_sent_an_event = has_sent_an_event or chunk.has_data
                yield chunk
        finally:
            if self._streams.get(name) is stream:
                del self._streams[name]
            if recording is not None:
                self._recordings.end(name, recording, is_kept=request.state.writer is not None)
        if stream.reader.is_stopped and not has_sent_an_event:
            message = "The request was cancelled by a stop before its reply had begun."
            raise ApiError(message, status=400, code="request_cancelled")

    async def before_passing(self, request: PassingRequest) -> AsyncIterator[Chunk] | None:
        if self.are_kept is False:
            return None
        name = request.query.get("conv_id", "")
        stream = self._streams.get(name)
        if request.method == "DELETE":
            self._recordings.forget(name)
            if stream is not None:
                stream.reader.stop()
        elif request.method == "GET":
            if stream is not None:
                await self._wait_until_known(name, stream)
            if stream is None or stream.request.state.writer is not None:
                return self._recordings.replay(name, request)
        return None

    async def _wait_until_known(self, name: str, stream: _Stream) -> None:
        while self._streams.get(name) is stream and not await self._is_known(name, stream.request):
            if await self._is_loading(stream.request):
                message = "The model of this stream is loading. Try again shortly."
                raise ApiError(message, status=503, code="server_unavailable")
            await asyncio.sleep(_POLL_SECONDS)

    async def _is_known(self, name: str, request: GatewayRequest) -> bool:
        """Return whether a running stream can be read again by now."""
        if not request.state.sent:
            return False
        if request.state.writer is not None:  # the gateway has its own recording
            return True
        # The server lists a stream only once it has read the request, which takes a moment.
        listed = await self.child.look(_LOOKUP, request.headers, {"conversation_ids": [name]})
        return not isinstance(listed, list) or any(not one.get("is_done") for one in listed)

    async def _is_loading(self, request: GatewayRequest) -> bool:
        if not self.child.supervisor.is_ready:
            return True
        entry = await router.entry_of(self.child, request.headers, str(request.body.get("model")))
        return at(entry, ("status", "value")) not in _READY
