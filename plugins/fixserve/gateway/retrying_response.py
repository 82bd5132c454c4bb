"""Joins the attempts at a request into the one reply that its client sees."""

from fixserve.errors import ApiError
from fixserve.gateway.call import Call, Head, Relay, Sink
from fixserve.gateway.call import InterruptedCallError as Interrupted
from fixserve.protocol import sse

_MAX_FRUITLESS_ATTEMPTS = 30


def cannot_resume(why: Exception) -> ApiError:
    message = f"The reply broke off because {why}, and cannot be resumed. Send the request again."
    return ApiError(message, status=503, code="reply_interrupted")


class RetryingResponse(Sink):
    """A reply that is tried again until the client has got some. A subclass may resume a stream."""

    def __init__(self, call: Call, onward: Sink) -> None:
        super().__init__(onward)
        self.call = call
        self.begun = False
        self.delivered = 0
        self._has_events = True

    @property
    def delivered(self) -> int:
        return self.call.state.delivered

    @delivered.setter
    def delivered(self, count: int) -> None:
        self.call.state.delivered = count

    async def run(self, relay: Relay) -> None:
        attempt, fruitless = await self.first_attempt(), 0
        while True:
            before = self.delivered
            try:
                await relay(attempt, self)
                await self.finish()
                return
            except Interrupted as why:
                fruitless = fruitless + why.counts if self.delivered == before else 0
                if fruitless >= _MAX_FRUITLESS_ATTEMPTS:
                    message = f"Gave up after {fruitless} attempts: {why}. See the server's log."
                    raise ApiError(message, status=503, code="server_unavailable") from None
                attempt = await self.next_attempt(why)
                if self.begun and self._has_events:
                    await self.onward.event(sse.KEEPALIVE)  # the client's time limit starts anew

    async def first_attempt(self) -> Call:
        return self.call

    async def next_attempt(self, why: Interrupted) -> Call:
        if self.delivered:
            raise cannot_resume(why)
        return self.call

    async def finish(self) -> None:
        """The attempt ran to its end."""

    async def whole(self, head: Head, data: bytes) -> None:
        if self.begun:
            error = self.call.chunk(data).error
            raise ApiError(error.message if error else "The server refused.", status=head.status)
        await self.onward.whole(head, data)

    async def begin(self, head: Head) -> None:
        if not self.begun:
            self.begun, self._has_events = True, head.has_events
            await self.onward.begin(head)

    async def event(self, data: bytes) -> None:
        self.delivered += not self._has_events or sse.has_data(data)
        await self.onward.event(data)
