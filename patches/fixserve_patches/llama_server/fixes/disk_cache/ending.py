"""Watches how a reply ends, on its way to the client."""

from collections import deque

from fixserve.gateway.backend import Call, Head, Sink
from fixserve.protocol import sse


class Ending(Sink):
    """Keeps the last events of a reply, which have its counts."""

    def __init__(self, onward: Sink) -> None:
        super().__init__(onward)
        self.last: deque[bytes] = deque(maxlen=2)
        self._status = 200

    async def whole(self, head: Head, data: bytes) -> None:
        self._status = head.status
        self.last.append(data)
        await self.onward.whole(head, data)

    async def event(self, data: bytes) -> None:
        if sse.has_data(data):
            self.last.append(data)
        await self.onward.event(data)

    def has_succeeded(self, call: Call) -> bool:
        """Return whether the server has produced output for this request, and no error."""
        small = (chunk for chunk in map(call.chunk, self.last) if not chunk.is_large)
        return self._status == 200 and bool(self.last) and not any(chunk.error for chunk in small)
