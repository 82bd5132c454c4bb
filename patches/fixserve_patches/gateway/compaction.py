"""The layer of `cached-compaction`."""

from collections.abc import AsyncIterator, Hashable
from itertools import takewhile
from typing import Any

from cachetools import LRUCache

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import with_whole_body
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.paths import Body
from fixserve.protocol.privacy import AGENT_HEADER
from fixserve.protocol.translation import KEEPS_TOOLS
from fixserve_patches.gateway.chats import parsed_chat
from fixserve_patches.gateway.response_store import owner_of
from fixserve_patches.shared.history.content import INSTRUCTIONS, Message, is_well_formed
from fixserve_patches.shared.history.notices import joined_to_results, text_of, with_more_text

# These words stand in Claude Code's request for a summary, and in Codex's.
_WORDINGS = ("create a detailed summary of the", "CONTEXT CHECKPOINT COMPACTION")
# Codex puts these words before a summary, in the conversation that goes on from it.
_BEFORE_A_SUMMARY = "Another language model started to solve this problem"
_NO_CALLS = "Do not call a tool. Answer with the summary, as text."
# Codex changes these for its request, and a template may print both.
_OF_THE_TOOLS = ("tools", "parallel_tool_calls")
_REMEMBERED_THREADS = 16


class Compaction(Layer):
    """Has a request for a summary go on from the prompt of the conversation that it sums up.

    The conversation that follows keeps the system prompt that it had.
    """

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._tools_by_thread: LRUCache[Hashable, Body] = LRUCache(_REMEMBERED_THREADS)

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.is_chat

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        request = await _with_instructions_first(request)
        if (continuing := await self._continuing(request)) is not None:
            async with call_next(continuing) as reply:
                chunks = aiter(reply)
                first = await anext(chunks)
                # With its tools and its reasoning, the prompt may be too long for the context.
                if first.status != 400:
                    record(self.fix_id, "repaired", "had a compaction continue its conversation")
                    yield first
                    async for chunk in chunks:
                        yield chunk
                    return
            request = request.as_another()
        async for chunk in call_next(request):
            yield chunk

    async def against_calls(self, request: GatewayRequest) -> Body:
        """Return the fields with which a model that is shown tools writes no call."""
        return {"tool_choice": "none", KEEPS_TOOLS: True}

    async def _continuing(self, request: GatewayRequest) -> GatewayRequest | None:
        """Return a request for a summary in a form that reuses the cache, or None for any other."""
        chat = parsed_chat(request)
        tools = self._tools_left_out(request, chat)
        given: Any = chat.get("messages")
        if not (given and isinstance(given, list) and is_well_formed(given[-1:])):
            return None
        *earlier, last = given
        text = text_of(last) if last["role"] == "user" else ""
        if not (text and (tools or any(wording in text for wording in _WORDINGS))):
            return None
        if not (is_well_formed(earlier) and any(map(_is_a_reply, earlier))):
            return None
        fields: Body = {}
        if tools:
            last = with_more_text(last, _NO_CALLS)
            fields = {**tools, **await self.against_calls(request)}
        messages = joined_to_results([*earlier, last], lambda message: message is last)
        if len(messages) == len(given) and not tools:
            return None
        return await with_whole_body(request, {**chat, **fields, "messages": messages})

    def _tools_left_out(self, request: GatewayRequest, chat: Body) -> Body | None:
        """Return the tools that Codex has so far sent in this thread, if it now sends none."""
        headers = {name.lower(): value for name, value in request.headers}
        thread = headers.get("thread-id") or chat.get("prompt_cache_key")
        if headers.get(AGENT_HEADER) != "codex" or not isinstance(thread, str):
            return None
        key = (owner_of(request.headers), thread)
        if not chat.get("tools"):
            return None if chat.get("response_format") else self._tools_by_thread.get(key)
        self._tools_by_thread[key] = {name: chat[name] for name in _OF_THE_TOOLS if name in chat}
        return None


async def _with_instructions_first(request: GatewayRequest) -> GatewayRequest:
    """Move the instructions back to the start, which Codex sends after a summary's old tasks."""
    chat = parsed_chat(request)
    messages: Any = chat.get("messages")
    if not isinstance(messages, list):
        return request
    opening = list(
        takewhile(lambda each: is_well_formed([each]) and not _is_a_reply(each), messages)
    )
    if not any(text_of(message).startswith(_BEFORE_A_SUMMARY) for message in opening):
        return request
    ordered = sorted(opening, key=lambda message: message["role"] not in INSTRUCTIONS)
    if ordered == opening:
        return request
    return await with_whole_body(request, {**chat, "messages": ordered + messages[len(opening) :]})


def _is_a_reply(message: Message) -> bool:
    return bool(message["role"] == "assistant")
