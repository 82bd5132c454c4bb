"""The last step: sends a request to the child, and cuts its reply into chunks."""

from collections import deque
from collections.abc import AsyncIterator, Iterable

import aiohttp

from fixserve.gateway.child_client import ChildClient, check_process, end_to_end
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext, Step
from fixserve.journal.reporting import HEADER, note_error
from fixserve.protocol import sse
from fixserve.protocol.chunk import Chunk, Head
from fixserve.protocol.dialect import error_told_by
from fixserve.protocol.privacy import PRIVATE_HEADER

# A stream's token counts are in one of its last few events.
_LAST_EVENTS = 3
_PLAIN_STREAMS = ("audio/", "application/octet")


class Sending(Step):
    """Makes one attempt at a request. Closing its reply cancels the server's work."""

    def __init__(self, child: ChildClient) -> None:
        self._child = child

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        child = self._child
        backend = child.backend
        check_process(request)
        await child.supervisor.ready()
        check_process(request)  # it may have been replaced meanwhile
        number = request.state.number
        headers = [*request.headers, (HEADER, str(number))]
        if request.state.is_private:
            headers.append((PRIVATE_HEADER, "1"))
        request.state.sent[:] = [request]
        note_error(number, None)
        backend.note_sent(request)
        async with child.open("POST", request.target, headers, request.payload(), number) as answer:
            is_stream = _is_stream(answer)
            head = Head(answer.status, end_to_end(answer.headers, "content-length"), is_stream)
            if not is_stream:
                whole = request.chunk(await answer.read(), head)
            elif not head.has_events:
                yield request.chunk(b"", head)
                async for piece in answer.content.iter_any():
                    child.heard += 1
                    yield request.chunk(piece)
                return
            else:
                events = _Events(child, request)
                yield request.chunk(b"", head)
                try:
                    while piece := await answer.content.readany():
                        for chunk in events.feed(piece):
                            yield chunk
                finally:  # a client may leave as soon as it has read the last event
                    _note_any_error(number, events.last)
                    await backend.note_reply(request, [*events.first, *events.last])
                if not (_is_framed(answer) or events.has_ended):
                    raise aiohttp.ClientPayloadError
                if events.splitter.rest:
                    yield request.chunk(events.splitter.rest)
                return
        _note_any_error(number, [whole])
        await backend.note_reply(request, [whole])
        yield whole


class _Events:
    """Cuts a stream into chunks, and keeps the `first` and the `last` ones for the journal."""

    def __init__(self, child: ChildClient, request: GatewayRequest) -> None:
        self.splitter = sse.Splitter()
        self._child = child
        self._request = request
        self._dialect = request.dialect
        self.first: list[Chunk] = []
        self.last: deque[Chunk] = deque(maxlen=_LAST_EVENTS)

    @property
    def has_ended(self) -> bool:
        """Return whether the stream has said that it is over."""
        return bool(self.last) and bool(self.last[-1].is_done or self.last[-1].error)

    def feed(self, piece: bytes) -> list[Chunk]:
        """Return the chunks that this piece of the stream completes."""
        if not piece.startswith(b":"):  # a hung server may go on sending pings
            self._child.heard += 1
        chunks = []
        for event in self.splitter.feed(piece):
            chunk = Chunk.of(event, self._dialect)
            if not self.first and self._child.backend.note_first_event(self._request, chunk):
                self.first.append(chunk)
            chunks.append(chunk)
        self.last.extend(chunks)
        return chunks


def _note_any_error(number: int, chunks: Iterable[Chunk]) -> None:
    for chunk in chunks:
        if not chunk.is_large and (chunk.status >= 400 or chunk.error):
            note_error(number, error_told_by(chunk.json, chunk.status))


def _is_stream(answer: aiohttp.ClientResponse) -> bool:
    if answer.status != 200:
        return False
    is_plain = answer.content_length is None and answer.content_type.startswith(_PLAIN_STREAMS)
    return is_plain or answer.content_type == sse.CONTENT_TYPE


def _is_framed(answer: aiohttp.ClientResponse) -> bool:
    """Return whether the end of the reply can be told from the end of the process."""
    return "Transfer-Encoding" in answer.headers or "Content-Length" in answer.headers
