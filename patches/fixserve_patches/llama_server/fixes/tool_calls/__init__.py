"""Has the replies to chats with tools checked."""

from collections.abc import AsyncIterator

from fixserve import Chunk
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve_patches.gateway.endings import Ending
from fixserve_patches.llama_server.adapter.choices import reply_with_endings
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.recovery import Recovery


class ToolCalls(Layer):
    """Delivers the calls that the server's parser has missed, and one that broke off as text."""

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.is_chat and bool(tool_options_of(request.body).tools)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        options = tool_options_of(request.body)
        reply = reply_with_endings(request, call_next, lambda: _Recovered(self.fix_id, options))
        async for chunk in reply:
            yield chunk


class _Recovered(Recovery, Ending):
    async def settle(self) -> list[Chunk]:
        return await off_loop(any(chunk.is_large for chunk in self.held), self.finish)
