"""The layer of `agent-notices`."""

from collections.abc import AsyncIterator

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import with_whole_body
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve_patches.gateway.chats import has_a_chat, parsed_chat
from fixserve_patches.shared.history.content import is_well_formed
from fixserve_patches.shared.history.notices import is_a_notice, joined_to_results


class AgentNotices(Layer):
    """Keeps a reminder or a notice inside a task from counting as a new turn of the user's."""

    def applies_to(self, request: GatewayRequest) -> bool:
        return has_a_chat(request)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        chat = parsed_chat(request)
        given = chat.get("messages")
        if is_well_formed(given):
            messages = joined_to_results(chat["messages"], is_a_notice)
            if len(messages) < len(chat["messages"]):
                record(self.fix_id, "repaired", "joined a notice to a tool's result", once=True)
                request = await with_whole_body(request, {**chat, "messages": messages})
        async for chunk in call_next(request):
            yield chunk
