"""The layer of `request-fields`, which has each field of a chat obeyed or refuses it."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fixserve import Chunk, refusal
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import whole_body, with_whole_body
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.openai import parts_of, text_part
from fixserve.protocol.paths import Body, at, objects_in, without
from fixserve.protocol.translation import UNSUPPORTED
from fixserve_patches.gateway.chats import has_a_chat
from fixserve_patches.gateway.endings import with_an_ending_for_each_choice
from fixserve_patches.gateway.request_fields import allowed_tools, other_tools
from fixserve_patches.shared.history.content import INSTRUCTIONS, joined

_NEEDS_A_CLOUD = {
    "audio": "No reply can be spoken here",
    "moderation": "No moderation runs here",
    "web_search_options": "No search runs here",
}
_VERBOSITY = {
    "low": "Keep your answers short.",
    "medium": "",
    "high": "Give thorough and detailed answers.",
}


class RequestFields(Layer):
    """Says in plain terms the fields of OpenAI's chat completions that no server reads."""

    def applies_to(self, request: GatewayRequest) -> bool:
        return has_a_chat(request)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        self._check(request)
        body = request.body
        is_plain = not (
            body.get("verbosity") or allowed_tools.are_set(body) or other_tools.are_used(body)
        )
        if is_plain:
            async for chunk in call_next(request):
                yield chunk
            return
        given = await whole_body(request)
        chat = allowed_tools.offering_only_those(other_tools.as_functions(given))
        chat = self._with_verbosity(chat)
        chunks = aiter(call_next(await with_whole_body(request, chat)))
        if request.is_chat and allowed_tools.are_set(given):
            new_ending = partial(allowed_tools.OnlyAllowed, self.fix_id, chat)
            chunks = with_an_ending_for_each_choice(chunks, new_ending)
        if request.is_chat and other_tools.are_used(given):
            chunks = other_tools.with_own_kinds_of_call(chunks, given)
        async for chunk in chunks:
            yield chunk

    def _check(self, request: GatewayRequest) -> None:
        body = request.body
        for name, why in _NEEDS_A_CLOUD.items():
            if body.get(name) is not None:
                raise refusal(self.fix_id, name, f"{why}. Leave out {name}.", code=UNSUPPORTED)
        if isinstance(body.get("modalities"), list) and "audio" in body["modalities"]:
            message = 'No reply can be spoken here. Set modalities to ["text"].'
            raise refusal(self.fix_id, "modalities", message, code=UNSUPPORTED)
        messages = body.get("messages")
        if request.is_chat and not request.bulk and not (messages and isinstance(messages, list)):
            message = "messages must be a list of at least one message."
            raise refusal(self.fix_id, "messages", message)

    def _with_verbosity(self, chat: Body) -> Body:
        """Tell the model at the end of its system prompt. No template has a variable for that."""
        verbosity = chat.get("verbosity") or "medium"
        if not (isinstance(verbosity, str) and verbosity in _VERBOSITY):
            raise refusal(self.fix_id, "verbosity", "verbosity must be low, medium or high.")
        messages: list[Any] = objects_in(chat.get("messages"))
        if sentence := _VERBOSITY[verbosity]:
            if at(messages, (0, "role")) not in INSTRUCTIONS:
                messages.insert(0, {"role": "system"})
            parts = [*objects_in(parts_of(messages[0].get("content"))), text_part(sentence)]
            messages[0] = {**messages[0], "content": joined(parts, "\n\n")}
        return {**without(chat, "verbosity"), "messages": messages}
