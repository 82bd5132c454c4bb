"""Writes a chat completion or its stream, for the fixes that change what a server has written."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fixserve.protocol import sse
from fixserve.protocol.chunk import Chunk
from fixserve.protocol.collecting import (
    GrowingCall,
    events_in,
    joined_calls,
    joined_reasoning,
    joined_text,
)
from fixserve.protocol.events import Output, Reasoning, Text, ToolCall, Usage
from fixserve.protocol.openai import tool_call, usage_object, wants_usage
from fixserve.protocol.paths import Body, at, objects_in, replaced, without

_OUTPUT_FIELDS = ("content", "reasoning_content", "tool_calls", "function_call")


class ChatFields:
    """Gives the pieces of one reply as the fields of a message or of its deltas.

    `calls` counts the tool calls so far. A piece of a call that has an index is a part of a
    streamed one, and only the first of those has a name.
    """

    def __init__(self, *, is_stream: bool, calls: int = 0) -> None:
        self._is_stream = is_stream
        self.calls = calls
        self._streamed: list[GrowingCall] = []

    def of(self, pieces: Iterable[object]) -> dict[str, Any]:
        """Return the fields for the text, the reasoning and the calls among `pieces`."""
        texts: dict[str, list[str]] = defaultdict(list)
        calls: list[Body] = []
        for piece in pieces:
            if isinstance(piece, ToolCall):
                self._add_call(piece, calls)
            elif isinstance(piece, Text):
                texts["content"].append(piece.text)
            elif isinstance(piece, Reasoning):
                texts["reasoning_content"].append(piece.text)
        fields: dict[str, Any] = {name: "".join(parts) for name, parts in texts.items()}
        if calls:
            fields["tool_calls"] = calls
        return fields

    def finish_reason(self, given: str) -> str:
        """Return why the reply has ended. One with a call that never closed counts as cut."""
        if not all(call.is_closed for call in self._streamed):
            return "length"
        return "tool_calls" if given == "stop" and self.calls else given

    def _add_call(self, piece: ToolCall, calls: list[Body]) -> None:
        is_streamed = piece.index is not None
        if is_streamed and piece.name:
            self._streamed.append(GrowingCall(piece))
        if is_streamed and self._streamed:
            self._streamed[-1].add(piece)
        if piece.name or not is_streamed:
            identifier = piece.id or f"call_{secrets.token_hex(12)}"
            call = tool_call(identifier, piece.name, piece.arguments)
            calls.append({"index": self.calls, **call} if self._is_stream else call)
            self.calls += 1
        elif calls:
            calls[-1]["function"]["arguments"] += piece.arguments
        else:
            calls.append({"index": self.calls - 1, "function": {"arguments": piece.arguments}})


def with_output(reply: Body, fields: Body, reason: str | None) -> Body:
    """Return a reply or an event of one choice, with these fields in place of its own output."""
    choice = {**reply["choices"][0], "finish_reason": reason}
    if "message" in choice:
        choice["message"] = {
            **without(choice["message"], *_OUTPUT_FIELDS),
            "content": None,
            **fields,
        }
    else:
        choice["delta"] = {**without(choice.get("delta") or {}, *_OUTPUT_FIELDS), **fields}
    edited: Body = replaced(reply, ("choices", 0), choice)
    return edited


def rewritten_ending(
    held: Sequence[Chunk], pieces: Sequence[Output], reason: str, calls_sent: int = 0
) -> list[Chunk]:
    """Return the end of one choice with `pieces` in place of what `held` says.

    The server's own ids, counts and last events stay. The client already has `calls_sent` calls.
    """
    fields = ChatFields(is_stream=not held[0].is_whole, calls=calls_sent).of(pieces)
    if any(at(chunk.json, ("choices", 0, "delta", "role")) for chunk in held):
        fields = {"role": "assistant", **fields}
    chunks = []
    for chunk in held:
        if at(chunk.json, ("choices", 0, "finish_reason")):
            chunks.append(chunk.edited(lambda reply: with_output(reply, fields, reason)))
        elif not chunk.json.get("choices"):
            chunks.append(chunk)
    return chunks


def new_completion(request: Body) -> dict[str, Any]:
    """Return the fields that name a new reply to this request."""
    identifier = f"chatcmpl-{secrets.token_hex(16)}"
    return {"id": identifier, "created": int(time.time()), "model": request.get("model", "")}


def _identity(request: Body, earlier: Body) -> dict[str, Any]:
    return {name: earlier.get(name) or new for name, new in new_completion(request).items()}


def written_endings(
    request: Body, earlier: Body, choices: Iterable[int], ending: Body, usage: Usage
) -> Iterator[bytes]:
    """Yield the last events of a stream, in which each of these choices gets this `ending`."""
    common = {**_identity(request, earlier), "object": "chat.completion.chunk"}
    for index in choices:
        yield sse.encode({"choices": [{"index": index, "delta": {}, **ending}], **common})
    if wants_usage(request):
        yield sse.encode({"choices": [], "usage": usage_object(usage), **common})
    yield sse.DONE


def written_ending(
    request: Body, earlier: Body, pieces: Sequence[Output], usage: Usage, ending: Body
) -> Iterator[bytes]:
    """Yield a whole reply, or the end of a stream, where the server has written none.

    `earlier` is an event that the client has of that stream, or empty. `ending` has the choice's
    `finish_reason`.
    """
    common = _identity(request, earlier)
    is_stream = bool(request.get("stream"))
    fields = ChatFields(is_stream=is_stream).of(pieces)
    message = {"role": "assistant", "content": "", **fields}
    if not is_stream:
        choice = {"index": 0, "message": message, **ending}
        whole = {"object": "chat.completion", "choices": [choice], "usage": usage_object(usage)}
        yield sse.encode_json(whole | common)
        return
    common["object"] = "chat.completion.chunk"
    delta = fields if earlier else message
    yield sse.encode({"choices": [{"index": 0, "finish_reason": None, "delta": delta}], **common})
    yield from written_endings(request, common, [0], ending, usage)


def whole_completion(chunks: Iterable[Chunk]) -> Body:
    """Return the chat completion that the events of a stream add up to."""
    reply: dict[str, Any] = {}
    by_choice: dict[int, list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        reply |= chunk.json
        for choice in objects_in(chunk.json.get("choices")):  # servers send one at a time
            by_choice[choice.get("index", 0)].append(chunk)
    choices = [_whole_choice(its_chunks) for _, its_chunks in sorted(by_choice.items())]
    return reply | {"object": "chat.completion", "choices": choices}


def _whole_choice(chunks: list[Chunk]) -> Body:
    events = events_in(chunks)
    pieces = [chunk.json["choices"][0] for chunk in chunks]
    choice = without(pieces[-1], "delta", "logprobs")
    message: dict[str, Any] = {"role": "assistant", "content": joined_text(events)}
    if reasoning := joined_reasoning(events):
        message["reasoning_content"] = reasoning
    if calls := joined_calls(events, is_limited=choice.get("finish_reason") == "length"):
        message["tool_calls"] = [tool_call(call.id, call.name, call.arguments) for call in calls]
    choice["message"] = message
    scores = [entry for piece in pieces for entry in objects_in(at(piece, ("logprobs", "content")))]
    if scores:
        choice["logprobs"] = {"content": scores}
    return choice
