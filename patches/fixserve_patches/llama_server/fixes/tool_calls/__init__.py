"""Has the replies to requests with tools checked, in the API of the server's own route."""

from fixserve.gateway.backend import Call, Head, Layer, Relay, Sink, off_loop
from fixserve_patches.gateway.choices.splitting import HoldingSink
from fixserve_patches.llama_server.adapter.choices import relay_each_choice
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.recovery import Recovery


class ToolCalls(Layer):
    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        tool_options = tool_options_of(call.body)
        if not (tool_options.tools and call.dialect.is_chat):
            await onward(call, sink)
            return

        def new_sink(outer: Sink) -> HoldingSink:
            return _Recovered(outer, call, Recovery(self.fix_id, call.request, tool_options))

        await relay_each_choice(call, sink, onward, new_sink)


class _Recovered(HoldingSink):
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

    async def finish(self) -> None:
        for event in self._recovery.finish():
            await self.onward.event(event)
