"""The one shape of all that the gateway does to a request and its reply.

A step gets a request, passes it to `call_next`, and yields the chunks of the reply:

    async def relay(self, request, call_next):
        async for chunk in call_next(request.with_fields(seed=1)):
            yield chunk

The first chunk has the reply's `head`. It is the whole reply, or else it is empty and opens a
stream. To try again, a step calls `call_next` again. To fail the request, it raises ApiError.
"""

import asyncio
import logging
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import cast

from fixserve.gateway.request import GatewayRequest
from fixserve.protocol.chunk import Chunk

# The setting `debug` turns this on. It gets routes and sizes, and never a prompt.
trace = logging.getLogger("fixserve.steps")

CallNext = Callable[[GatewayRequest], "Reply"]


class Step:
    """One thing that the gateway does to a request and its reply."""

    def applies_to(self, request: GatewayRequest) -> bool:
        """Return whether the step has anything to do. If not, it costs this request nothing."""
        return True

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        """Yield the chunks of the reply to `request`."""
        async for chunk in call_next(request):
            yield chunk


class Reply:
    """The chunks that a request gets from a sequence of steps. The last must not call on.

    What is left unread is closed when the request or the attempt ends. A step that leaves a reply
    early and then goes on closes it at once, by reading it inside `async with`. That cancels the
    server's work on it.
    """

    def __init__(self, steps: Sequence[Step], request: GatewayRequest) -> None:
        index = next(index for index, step in enumerate(steps) if step.applies_to(request))
        request.state.steps_taken.append(type(steps[index]).__name__)
        self._later_steps = steps[index + 1 :]
        self._inner_replies: list[Reply] = []
        chunks = steps[index].relay(request, self._call_next)
        self._chunks = cast(AsyncGenerator[Chunk, None], chunks)

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return self._chunks

    async def __aenter__(self) -> "Reply":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End the steps that are still at work on it, the innermost first."""
        try:
            while self._inner_replies:
                await self._inner_replies.pop().close()
        finally:
            await self._chunks.aclose()

    async def collect(self) -> list[Chunk]:
        """Return all its chunks."""
        return [chunk async for chunk in self._chunks]

    def _call_next(self, request: GatewayRequest) -> "Reply":
        reply = Reply(self._later_steps, request)
        self._inner_replies.append(reply)
        return reply


class StoppableReader:
    """Reads a reply until it ends, or until `stop` is called, by this request or by another."""

    def __init__(self, reply: Reply) -> None:
        self.is_stopped = False
        self._chunks = aiter(reply)
        self._task = asyncio.current_task()
        self._is_waiting = False

    def stop(self) -> None:
        """End the reading, even in the middle of a long wait for the next chunk."""
        if self._is_waiting and self._task and not self.is_stopped:
            self._task.cancel()
        self.is_stopped = True

    def __aiter__(self) -> "StoppableReader":
        return self

    async def __anext__(self) -> Chunk:
        if self.is_stopped:
            raise StopAsyncIteration
        self._is_waiting = True
        try:
            return await anext(self._chunks)
        except asyncio.CancelledError:
            if not self.is_stopped or self._is_also_cancelled():
                raise
            raise StopAsyncIteration from None
        finally:
            self._is_waiting = False

    def _is_also_cancelled(self) -> bool:
        """Take back the cancellation that `stop` has made, and return whether another is left."""
        if sys.version_info >= (3, 11):
            return bool(self._task and self._task.uncancel())
        return False


class AttemptInterruptedError(Exception):
    """This attempt is over, through no fault of the client, and the gateway tries again.

    It `counts` if the request may have brought it about, so that trying forever would be wrong. The
    `retrying_fix` gets the credit once the request is really sent again.
    """

    def __init__(self, why: str, *, counts: bool = True) -> None:
        super().__init__(why)
        self.counts = counts
        self.retrying_fix: str | None = None
