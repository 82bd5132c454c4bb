"""Tells an example from a call in a reply that is not streamed, where the server hides its place.

Under Ling 3.0's template text may follow a call, and the server joins it to the text before. Only
a stream shows that a call stood in a code block, so the reply is made of a stream.
"""

from collections import defaultdict
from typing import Any

from fixserve import Chunk
from fixserve.gateway.backend import Call, Layer, Relay, Sink
from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.events import Reasoning, Text
from fixserve.protocol.openai import tool_call
from fixserve.protocol.paths import Body, at, objects_in
from fixserve.protocol.responses import Responses
from fixserve_patches.llama_server.adapter.instance import setup_of
from fixserve_patches.llama_server.fixes.tool_calls.whole_messages import (
    CollectedMessage,
    StreamCollector,
    may_be_streamed,
)
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.recovery import joined_calls


class JoinedText(Layer):
    # Inside an attempt, so that a request that is interrupted simply starts over.
    per_attempt = True

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        is_whole_chat = call.dialect.is_chat and not call.request.streams
        has_tools = is_whole_chat and tool_options_of(call.body).tools
        if has_tools and (await setup_of(self.link, call)).joins_text_around_calls:
            streamed = call.with_field("stream", True)
            if may_be_streamed(self.backend, streamed):
                streamed = streamed.with_field("stream_options", {"include_usage": True})
                kind = CollectedMessage if isinstance(call.dialect, Anthropic) else _Collected
                collected = kind(sink, call)
                await onward(streamed, collected)
                if await collected.finish():
                    return
        await onward(call, sink)


class _Collected(StreamCollector):
    """Makes a chat completion or a response."""

    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward, call)
        self._chunks: list[Chunk] = []

    async def event(self, data: bytes) -> None:
        if (chunk := self._call.chunk(data)).json:
            self._chunks.append(chunk)

    def _reply(self) -> Body | None:
        if not self._chunks or any(chunk.error for chunk in self._chunks):
            return None
        if isinstance(self._call.dialect, Responses):
            response: Body = self._chunks[-1].json["response"]
            return response
        return _completion_of(self._chunks)


def _completion_of(chunks: list[Chunk]) -> Body:
    by_choice: dict[int, list[Chunk]] = defaultdict(list)
    reply: dict[str, Any] = {}
    for chunk in chunks:
        reply |= chunk.json
        for choice in objects_in(chunk.json.get("choices")):  # the server sends one at a time
            by_choice[choice.get("index", 0)].append(chunk)
    choices = [_choice_of(index, its) for index, its in sorted(by_choice.items())]
    return reply | {"object": "chat.completion", "choices": choices}


def _choice_of(index: int, chunks: list[Chunk]) -> Body:
    events = [event for chunk in chunks for event in chunk.content]
    pieces = [chunk.json["choices"][0] for chunk in chunks]
    reason = pieces[-1].get("finish_reason")
    message: dict[str, Any] = {"role": "assistant"}
    message["content"] = "".join(event.text for event in events if type(event) is Text)
    if reasoning := "".join(event.text for event in events if type(event) is Reasoning):
        message["reasoning_content"] = reasoning
    if calls := joined_calls(events, is_limited=reason == "length"):
        message["tool_calls"] = [tool_call(call.id, call.name, call.arguments) for call in calls]
    choice = {"index": index, "message": message, "finish_reason": reason}
    if scores := [e for piece in pieces for e in objects_in(at(piece, ("logprobs", "content")))]:
        choice["logprobs"] = {"content": scores}
    return choice
