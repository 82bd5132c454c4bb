"""Says a request's thinking in the terms that the template and the server take, and counts it."""

from collections.abc import AsyncIterator
from functools import partial

from fixserve import Chunk
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.collecting import joined_reasoning, joined_text
from fixserve.protocol.openai import with_reasoning_tokens
from fixserve.protocol.paths import without
from fixserve_patches.llama_server.adapter.dialects import renders_a_chat
from fixserve_patches.llama_server.adapter.instance import chosen_instance
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.template import controls_of
from fixserve_patches.llama_server.adapter.thinking import budget_fields
from fixserve_patches.shared.thinking.options import THINKING_FIELDS, thinking_options_of

# The server would put the closing tag right after a word. SmolLM3 then thinks on in its answer.
_NEW_LINE = {"reasoning_budget_message": "\n"}
_OWN_ENDING = "--reasoning-budget-message THINK_BUDGET_MESSAGE"


class Thinking(Layer):
    """Turns a chat's switch, effort and budget into its template's variables and a budget."""

    def applies_to(self, request: GatewayRequest) -> bool:
        return renders_a_chat(request.route) and bool(thinking_options_of(request.body))

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        body = request.body
        own = body.get("chat_template_kwargs")
        controls = await controls_of(self.child, request)
        thinking = controls.apply(thinking_options_of(body), own if isinstance(own, dict) else {})
        body = {**without(body, *THINKING_FIELDS), "chat_template_kwargs": thinking.variables}
        if thinking.budget is not None:
            instance = chosen_instance(request)
            ending = {} if instance.flags.value(_OWN_ENDING) or not thinking.budget else _NEW_LINE
            body = {**ending, **budget_fields(instance.setup, thinking.budget), **body}
        async for chunk in call_next(request.with_body(body)):
            yield chunk


class ReasoningTokens(Layer):
    """Adds the size of a reply's reasoning to its usage.

    A stream has an event for each token. The reasoning of a whole reply is tokenized.
    """

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.is_chat

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        count = 0
        async for chunk in call_next(request):
            if chunk.mentions(b'"reasoning_content"'):
                count += await self._count_in(chunk, request) if chunk.is_whole else 1
            if chunk.mentions(b'"completion_tokens"') and not chunk.mentions(b'"reasoning_tokens"'):
                edit = partial(with_reasoning_tokens, count=count)
                chunk = await off_loop(chunk.is_large, chunk.edited, edit)
            yield chunk

    async def _count_in(self, whole: Chunk, request: GatewayRequest) -> int:
        """Tokenize a whole reply's reasoning. The model may have spelt it in fewer tokens."""
        if whole.mentions(b'"reasoning_tokens"') or whole.usage is None:
            return 0
        events = await off_loop(whole.is_large, lambda: whole.content)
        reader = Reader(self.child, request, blame=False)
        reasoning = await reader.tokenize(joined_reasoning(events), whole=False)
        generated = whole.usage.generated or 0
        if len(reasoning) < generated:
            return len(reasoning)
        answer = await reader.tokenize(joined_text(events), whole=False)
        return max(generated - len(answer), 1)
