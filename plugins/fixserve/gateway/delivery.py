"""Joins the attempts at a request into the one reply that its client sees."""

from fixserve.errors import ApiError
from fixserve.gateway import sse
from fixserve.gateway.exchange import Call, Head, Relay, Sink
from fixserve.gateway.exchange import InterruptedCallError as Interrupted

_MAX_FRUITLESS_ATTEMPTS = 30


def cannot_resume(why: Exception) -> ApiError:
    message = f"The reply broke off because {why}, and cannot be resumed. Send the request again."
    return ApiError(message, status=503, code="reply_interrupted")


class Delivery(Sink):
    """Tries again for as long as the client has got nothing. A subclass may resume a stream."""

    def __init__(self, call: Call, onward: Sink) -> None:
        super().__init__(onward)
        self.call = call
        self.begun = False
        self.delivered = 0
        self._has_events = True

    @property
    def delivered(self) -> int:
        return self.call.errand.delivered

    @delivered.setter
    def delivered(self, count: int) -> None:
        self.call.errand.delivered = count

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
                if (
                    self.begun and self._has_events
                ):  # so that the client's own time limit starts anew
                    await self.onward.event(sse.KEEPALIVE)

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
            error = sse.json_object(data).get("error")
            cause = error.get("message") if isinstance(error, dict) else error
            raise ApiError(str(cause or "The server refused to go on."), status=head.status)
        await self.onward.whole(head, data)

    async def begin(self, head: Head) -> None:
        if not self.begun:
            self.begun, self._has_events = True, head.has_events
            await self.onward.begin(head)

    async def event(self, data: bytes) -> None:
        self.delivered += not self._has_events or sse.has_data(data)
        await self.onward.event(data)
