"""Keeps a conversation's translated stream for `GET /v1/stream`, within the server's own limits."""

import asyncio
from collections.abc import AsyncIterator

from fixserve import Chunk, RequestError
from fixserve.gateway.request import GatewayRequest, PassingRequest
from fixserve.protocol.chunk import Head
from fixserve.protocol.request import PLAIN

_MAX_BYTES = 4 * 2**20
_KEPT_SECONDS = 300


class Recording:
    """The latest bytes of one stream, as its client got them. The first `dropped` are gone."""

    def __init__(self) -> None:
        self.dropped = 0
        self._data = bytearray()
        self._has_ended = False
        self._changed = asyncio.Event()

    def add(self, data: bytes) -> None:
        """Append what the client has got."""
        self._data += data
        excess = max(len(self._data) - _MAX_BYTES, 0)
        del self._data[:excess]
        self.dropped += excess
        self._changed.set()

    def end(self) -> None:
        """Note that the stream is over."""
        self._has_ended = True
        self._changed.set()

    async def read_from(self, offset: int) -> AsyncIterator[bytes]:
        """Yield the bytes from an offset on, until the stream ends or the reader falls behind."""
        while offset >= self.dropped:
            if data := bytes(self._data[offset - self.dropped :]):
                offset += len(data)
                yield data
            elif self._has_ended:
                return
            else:
                self._changed.clear()
                await self._changed.wait()


class Recordings:
    """The latest recording of each conversation."""

    def __init__(self) -> None:
        self._by_name: dict[str, Recording] = {}

    def begin(self, name: str, request: GatewayRequest) -> Recording:
        """Record all that the client of this request gets from now on."""
        recording = Recording()
        self._by_name[name] = recording
        request.state.on_write = recording.add
        return recording

    def end(self, name: str, recording: Recording, *, is_kept: bool) -> None:
        """End a recording, once the events of an error have been written too."""
        loop = asyncio.get_running_loop()
        loop.call_soon(recording.end)
        loop.call_later(_KEPT_SECONDS if is_kept else 0, self._expire, name, recording)

    def forget(self, name: str) -> None:
        """Drop a conversation's recording, if it has one."""
        self._by_name.pop(name, None)

    def replay(self, name: str, request: PassingRequest) -> AsyncIterator[Chunk] | None:
        """Return the reply to a GET, or None if the conversation has no recording."""
        recording = self._by_name.get(name)
        if recording is None:
            return None
        offset = request.query.get("from") or "0"
        if not (offset.isascii() and offset.isdigit() and len(offset) < 20):
            raise RequestError("from", "from must be a number of bytes.")
        if int(offset) < recording.dropped:
            raise RequestError("from", "That part of the stream is gone. Send the request again.")
        return _as_reply(recording.read_from(int(offset)), request)

    def _expire(self, name: str, recording: Recording) -> None:
        if self._by_name.get(name) is recording:
            del self._by_name[name]


async def _as_reply(pieces: AsyncIterator[bytes], request: PassingRequest) -> AsyncIterator[Chunk]:
    yield Chunk.of(b"", PLAIN, Head(200, request.cors).for_success(is_stream=True))
    async for piece in pieces:
        yield Chunk.of(piece, PLAIN)
