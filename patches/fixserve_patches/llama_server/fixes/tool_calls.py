"""Has the replies to requests with tools checked, in the API of the server's own route."""

from fixserve.gateway.backend import Call, Head, Layer, Relay, Sink, off_loop
from fixserve_patches.features.tool_calls.recovery import Recovery
from fixserve_patches.features.tool_calls.wishes import wishes_of


class ToolCalls(Layer):
    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        wishes = wishes_of(call.body)
        if not (wishes.tools and call.dialect.is_chat and call.body.get("n") in (None, 1)):
            return await onward(call, sink)
        recovery = Recovery(self.fix_id, call.request, wishes)
        await onward(call, _Recovered(sink, call, recovery))
        for event in recovery.finish():
            await sink.event(event)
        return None


class _Recovered(Sink):
    def __init__(self, onward: Sink, call: Call, recovery: Recovery) -> None:
        super().__init__(onward)
        self._call = call
        self._recovery = recovery

    async def whole(self, head: Head, data: bytes) -> None:
        if head.status == 200:
            chunk = self._call.chunk(data)
            data = await off_loop(chunk.is_large, b"".join, self._recovery.edit(chunk))
        await self.onward.whole(head, data)

    async def event(self, data: bytes) -> None:
        for event in self._recovery.edit(self._call.chunk(data)):
            await self.onward.event(event)
