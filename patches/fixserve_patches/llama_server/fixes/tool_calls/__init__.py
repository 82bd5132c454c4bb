"""Has the replies to chats with tools read, or else checked."""

from collections.abc import AsyncIterator
from functools import partial

from fixserve import Chunk
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.collecting import events_in
from fixserve.protocol.events import Event
from fixserve.protocol.openai import prefill_of
from fixserve.protocol.paths import without
from fixserve_patches.gateway.endings import Ending
from fixserve_patches.llama_server.adapter.choices import reply_with_endings
from fixserve_patches.llama_server.adapter.continuation import is_constrained
from fixserve_patches.llama_server.adapter.instance import instance_of
from fixserve_patches.llama_server.adapter.streams import without_conversation
from fixserve_patches.llama_server.adapter.template import markup_of
from fixserve_patches.llama_server.fixes.tool_calls.free_calls import FreeCalls, as_free
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.recovery import Recovery
from fixserve_patches.shared.tool_calls.unclosed import UnclosedCalls

_NOT_OF_THE_SECOND = ("stream", "stream_options", "logprobs", "top_logprobs", "n", "n_cmpl")


class ToolCalls(Layer):
    """Lets the model write its calls without the server's grammar, and reads them here.

    That grammar cuts an answer that only names a call's tag, and allows one order of arguments.
    Where it has to stay, the server's own reading is checked instead.
    """

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.is_chat and bool(tool_options_of(request.body).tools)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        markup = await markup_of(self.child, request)
        if await self._can_be_free(request, markup):
            options = tool_options_of(request.body)
            ask_again = partial(self._again_under_the_grammar, request, markup, call_next)
            new_ending = partial(
                FreeCalls, self.fix_id, markup, options, request.streams, ask_again
            )
            reply = reply_with_endings(as_free(request), call_next, new_ending)
        else:
            reply = self._under_the_grammar(request, markup, call_next)
        unclosed = UnclosedCalls()
        async for chunk in reply:
            for checked in unclosed.edit(chunk) if request.streams else (chunk,):
                yield checked

    async def _can_be_free(self, request: GatewayRequest, markup: Markup) -> bool:
        """Return whether the server would pass on all the text of a call, and only of a call."""
        body = request.body
        # The server's parser drops a call that is a message of its own, unless it expects one.
        # And in a call with no tags, only that parser can tell where it begins.
        if not markup.calls or markup.frames_answers or markup.family == "bare":
            return False
        if is_constrained(body) or tool_options_of(body).strict or prefill_of(body):
            return False
        setup = (await instance_of(self.child, request)).setup
        leaves_thoughts = body.get("reasoning_format", setup.reasoning_format) == "none"
        return not (setup.has_grammar or leaves_thoughts)

    def _under_the_grammar(
        self, request: GatewayRequest, markup: Markup, call_next: CallNext
    ) -> AsyncIterator[Chunk]:
        options = tool_options_of(request.body)
        new_ending = partial(_Recovered, self.fix_id, options, markup.inner_call)
        return reply_with_endings(request, call_next, new_ending)

    async def _again_under_the_grammar(
        self, request: GatewayRequest, markup: Markup, call_next: CallNext
    ) -> list[Event]:
        """Return a second reply, for a model that needs the grammar's help to write its call."""
        body = without(request.body, *_NOT_OF_THE_SECOND)
        # A sampled reply may take another turn, and the model has already chosen to call.
        if body.get("temperature") != 0 and body.get("top_k") != 1:
            body["tool_choice"] = "required"
        second = without_conversation(request.as_another()).with_body(body)
        return events_in(
            [each async for each in self._under_the_grammar(second, markup, call_next)]
        )


class _Recovered(Recovery, Ending):
    async def settle(self) -> list[Chunk]:
        return await off_loop(any(chunk.is_large for chunk in self.held), self.finish)
