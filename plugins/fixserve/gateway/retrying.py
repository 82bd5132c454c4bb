"""Joins the attempts at a request into the one reply that its client sees."""

from collections.abc import AsyncIterator, Callable

from fixserve.errors import ApiError
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import AttemptInterruptedError, CallNext, Reply, Step
from fixserve.journal.entries import JOURNAL
from fixserve.protocol import sse
from fixserve.protocol.chunk import Chunk, Head
from fixserve.protocol.dialect import error_told_by
from fixserve.records import record

_MAX_FRUITLESS_ATTEMPTS = 30


def cannot_resume(why: object) -> ApiError:
    """Return the error that ends a stream which cannot go on."""
    message = f"The reply broke off because {why}, and cannot be resumed. Send the request again."
    return ApiError(message, status=503, code="reply_interrupted")


class RetryPlan:
    """Sends a request again until its client has got some of the reply.

    A subclass may go on with a stream too.
    """

    def __init__(self, request: GatewayRequest) -> None:
        self.request = request

    async def first_attempt(self) -> GatewayRequest:
        """Return the request to send first."""
        return self.request

    async def next_attempt(self, why: AttemptInterruptedError) -> GatewayRequest:
        """Return the request to send after an interruption, or raise ApiError to give up."""
        if self.request.state.delivered:
            raise cannot_resume(why)
        return self.request

    async def new_chunks(self, reply: Reply) -> AsyncIterator[Chunk]:
        """Yield the chunks of an attempt that the client does not have yet, and count them."""
        has_events = True
        async for chunk in reply:
            if chunk.head is not None:
                has_events = chunk.head.has_events
            elif not has_events or sse.has_data(chunk):
                self.request.state.delivered += 1
            yield chunk


def _note_retry(request: GatewayRequest, why: AttemptInterruptedError) -> None:
    if entry := JOURNAL.entry_of(request.state.number):
        entry.note_retry(str(why))
    if why.retrying_fix:
        record(why.retrying_fix, "retried", f"sent a request again, as {why}")


class Retries(Step):
    """Repeats the later steps whenever an attempt is interrupted."""

    def __init__(self, plan_for: Callable[[GatewayRequest], RetryPlan]) -> None:
        self._plan_for = plan_for

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        state = request.state
        state.delivered = 0
        plan = self._plan_for(request)
        attempt = await plan.first_attempt()
        head: Head | None = None
        fruitless = 0
        while True:
            delivered_before = state.delivered
            try:
                async with call_next(attempt) as reply:
                    async for chunk in plan.new_chunks(reply):
                        if chunk.head is None:
                            yield chunk
                        elif head is None:
                            head = chunk.head
                            yield chunk
                        elif chunk.is_whole:  # the server has refused to go on with a stream
                            raise error_told_by(chunk.json, chunk.status)
                return
            except AttemptInterruptedError as why:
                if head is not None and not head.is_stream:  # the client has all of it
                    return
                if state.delivered > delivered_before:
                    fruitless = 0
                elif why.counts:
                    fruitless += 1
                if fruitless >= _MAX_FRUITLESS_ATTEMPTS:
                    message = f"Gave up after {fruitless} attempts: {why}. See the server's log."
                    raise ApiError(message, status=503, code="server_unavailable") from None
                attempt = await plan.next_attempt(why)
                _note_retry(request, why)
            if head is not None and head.has_events:
                yield request.chunk(sse.KEEPALIVE)  # the client's time limit starts anew
