"""Has the replies to chats with tools read, or else checked."""

from collections.abc import AsyncIterator
from functools import partial

from fixserve import Chunk
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.bodies import off_loop, whole_body, with_whole_body
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.collecting import events_in
from fixserve.protocol.events import Event
from fixserve.protocol.openai import prefill_of, prefilled
from fixserve.protocol.paths import Body, without
from fixserve_patches.gateway.endings import Ending
from fixserve_patches.llama_server.adapter.choices import reply_with_endings, with_endings
from fixserve_patches.llama_server.adapter.continuation import is_constrained
from fixserve_patches.llama_server.adapter.instance import instance_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.streams import without_conversation
from fixserve_patches.llama_server.adapter.template import markup_of, takes_tools_as_a_variable
from fixserve_patches.llama_server.fixes.tool_calls.any_order import FittingCalls, in_any_order
from fixserve_patches.llama_server.fixes.tool_calls.free_calls import FreeCalls, as_free
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.recovery import Recovery
from fixserve_patches.shared.tool_calls.unclosed import UnclosedCalls

# A shorter thought is soon written again, which gives the very reply that there would have been.
_LONG_THOUGHT = 400
_NOT_OF_THE_SECOND = ("stream", "stream_options", "logprobs", "top_logprobs", "n", "n_cmpl")


def _offers_tools(request: GatewayRequest) -> bool:
    return request.is_chat and bool(tool_options_of(request.body).tools)


async def _needs_the_grammar(child: ChildClient, request: GatewayRequest, markup: Markup) -> bool:
    """Return whether a chat wants the server's grammar, or what only the server's parser does."""
    body = request.body
    if not markup.calls or is_constrained(body) or tool_options_of(body).strict or prefill_of(body):
        return True
    setup = (await instance_of(child, request)).setup
    return setup.has_grammar or body.get("reasoning_format", setup.reasoning_format) == "none"


def _checked(
    fix_id: str, request: GatewayRequest, markup: Markup, call_next: CallNext
) -> AsyncIterator[Chunk]:
    """Send a chat on, and return the reply as the server reads it, mended where it must be."""
    new_ending = partial(_Recovered, fix_id, tool_options_of(request.body), markup.inner_call)
    return reply_with_endings(request, call_next, new_ending)


class _Recovered(Recovery, Ending):
    async def settle(self) -> list[Chunk]:
        return await off_loop(any(chunk.is_large for chunk in self.held), self.finish)


class ToolCalls(Layer):
    """Checks the calls that need the server's grammar, and fails a stream with one left open."""

    def applies_to(self, request: GatewayRequest) -> bool:
        return _offers_tools(request)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        markup = await markup_of(self.child, request)
        if await _needs_the_grammar(self.child, request, markup):
            reply = _checked(self.fix_id, request, markup, call_next)
        else:
            reply = aiter(call_next(request))
        unclosed = UnclosedCalls()
        async for chunk in reply:
            for checked in unclosed.edit(chunk) if request.streams else (chunk,):
                yield checked


class WithoutTheGrammar(Layer):
    """Lets the model write all other calls without the server's grammar, or with a looser one.

    That grammar cuts an answer that only names a call's tag, and allows one order of arguments.
    """

    place = Place.AFTER_REQUEST

    def applies_to(self, request: GatewayRequest) -> bool:
        return _offers_tools(request)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        async for chunk in await self._reply(request, call_next):
            yield chunk

    async def _reply(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        markup = await markup_of(self.child, request)
        if await _needs_the_grammar(self.child, request, markup):
            return aiter(call_next(request))
        options = tool_options_of(request.body)
        ask_again = partial(self._again_under_the_grammar, request, markup, call_next)
        # Unless it expects a call, the server drops one that is a message of its own. And in text,
        # only its parser can tell where a call with no tags begins.
        if not (markup.frames_answers or markup.family == "bare"):
            reading = partial(FreeCalls, self.fix_id, markup, options, request.streams, ask_again)
            return reply_with_endings(as_free(request), call_next, reading)
        if not await takes_tools_as_a_variable(self.child, request):
            return _checked(self.fix_id, request, markup, call_next)
        reply = _checked(self.fix_id, in_any_order(request, markup), markup, call_next)
        return with_endings(request, reply, partial(FittingCalls, self.fix_id, options, ask_again))

    async def _again_under_the_grammar(
        self, request: GatewayRequest, markup: Markup, call_next: CallNext, thought: str
    ) -> list[Event]:
        """Return a second reply, for a model that needs the grammar's help to write its call."""
        body: Body = without(await whole_body(request), *_NOT_OF_THE_SECOND)
        if continued := await self._after_the_thought(request, body, thought):
            body = continued
        elif body.get("temperature") != 0 and body.get("top_k") != 1:
            # A sampled reply may take another turn, and the model has already chosen to call.
            body = {**body, "tool_choice": "required"}
        second = await with_whole_body(without_conversation(request.as_another()), body)
        reply = _checked(self.fix_id, second, markup, call_next)
        return events_in([chunk async for chunk in reply])

    async def _after_the_thought(
        self, request: GatewayRequest, chat: Body, thought: str
    ) -> Body | None:
        """Return the chat that goes on from a long thought, if the server can be given that."""
        if len(thought) < _LONG_THOUGHT or prefill_of(chat) is not None:
            return None
        continued = prefilled(chat, thought, "")
        prompt = await Reader(self.child, request, blame=False).render(continued) or ""
        return continued if prompt.rstrip().endswith(thought.strip()) else None
