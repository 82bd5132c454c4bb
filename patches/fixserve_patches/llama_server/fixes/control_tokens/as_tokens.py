"""Serves a chat from its tokens, which only the server's route for raw completions takes."""

from collections.abc import AsyncIterator

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.bodies import whole_body, with_whole_body
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.openai import prefill_of
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter import router
from fixserve_patches.llama_server.adapter.continuation import is_constrained
from fixserve_patches.llama_server.adapter.prompts import choices_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.streams import (
    as_stream,
    as_whole_reply,
    with_prefill,
)
from fixserve_patches.llama_server.adapter.template import markup_of
from fixserve_patches.llama_server.fixes.control_tokens.completion import ROUTE, ChatAsCompletion
from fixserve_patches.shared.history import media
from fixserve_patches.shared.history.control_tokens import (
    BREAK,
    tokens_of_a_break,
    with_breaks_replaced,
    without_breaks,
)
from fixserve_patches.shared.tool_calls.markup import Markup
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts

# A chat with this field has breaks in its messages.
HAS_BREAKS = "fixserve_has_breaks"
_WORD_JOINER = "\u2060"


class AsTokens(Layer):
    """Sends a chat that has breaks as tokens, or with a word joiner for each if that cannot be."""

    place = Place.ATTEMPT

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.is_chat and bool(request.body.get(HAS_BREAKS))

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        chat = await whole_body(request)
        markup = await markup_of(self.child, request)
        reader = Reader(self.child, request)
        prompt = await reader.render(chat) if _can_be_a_completion(chat, markup) else None
        if prompt is None:
            record(self.fix_id, "warned", "put a word joiner into a control token's spelling")
            messages = with_breaks_replaced(chat["messages"], _WORD_JOINER)
            joined = await with_whole_body(request, {**chat, "messages": messages})
            chunks = aiter(call_next(joined))
        else:
            parts = ReplyParts.of(self.fix_id, markup, _end_of(prompt, chat, markup), chat)
            streamed = request if request.streams else as_stream(request)
            route = self.backend.prefix + router.route_as_for(request, ROUTE)
            completion = ChatAsCompletion(
                streamed, route, reader, parts, call_next, streams=request.streams
            )
            chunks = completion.chunks(await tokens_of(prompt, reader))
            if not request.streams:
                yield with_prefill(await as_whole_reply(request, chunks), chat)
                return
        async for chunk in chunks:
            yield chunk


def _can_be_a_completion(chat: Body, markup: Markup) -> bool:
    """Return False for a chat that needs what only the server's route for chats does."""
    has_unknown_calls = chat.get("tools") and not markup.calls
    has_media = any(media.media_in(chat["messages"]))
    needs_more = chat.get("logprobs") or choices_of(chat) > 1 or is_constrained(chat)
    return not (has_unknown_calls or has_media or needs_more)


def _end_of(prompt: str, chat: Body, markup: Markup) -> str:
    """Return the end of a prompt that tells a reader where the reply begins."""
    if prefill_of(chat) is None or markup.thinking is None:
        return prompt
    opening, closing = markup.thinking
    return opening if prompt.rfind(opening) > prompt.rfind(closing) else closing


async def tokens_of(prompt: str, reader: Reader) -> list[int]:
    """Return the tokens of a prompt that has breaks, without those."""
    samples = {text: await reader.tokenize(text, whole=False) for text in ("<", f"<{BREAK}|")}
    of_a_break = tokens_of_a_break(samples.__getitem__)
    return without_breaks(await reader.tokenize(prompt, whole=True), of_a_break)
