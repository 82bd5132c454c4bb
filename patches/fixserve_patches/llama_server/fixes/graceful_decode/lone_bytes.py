"""A byte that is not UTF-8 costs one replacement character, not the whole reply.

It is the parser of chat replies that fails on it. A raw completion can be sent again with a
parser that reads nothing. A chat cannot, but there the error quotes the text that was lost. It
does not quote the reasoning before that text, which only a stream gives.
"""

import json
import re

from fixserve import ApiError, Chunk, record
from fixserve.gateway.backend import Call, Head, InterruptedCallError, Layer, Relay, Sink
from fixserve.protocol import sse
from fixserve.protocol.anthropic import Anthropic
from fixserve.protocol.events import Finish, Reasoning, Text, Usage
from fixserve.protocol.responses import Responses
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.prompts import whole_prompt_of
from fixserve_patches.llama_server.adapter.reader import Reader

REPLACEMENT = "\ufffd"
_NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
_QUOTE = re.compile(r"Failed to parse input at pos ([0-9]+): (.*)", re.DOTALL)
_UNPARSED = "unparsed"


class _LostReplyError(Exception):
    """The parser failed on `text`, which begins at byte `position` of the assistant's turn."""

    def __init__(self, position: int, text: str) -> None:
        self.position = position
        self.text = text


class _Watch(Sink):
    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward)
        self._call = call
        self.head: Head | None = None
        self.events: list[Chunk] = []

    async def whole(self, head: Head, data: bytes) -> None:
        self.head = head
        await self.onward.whole(head, self._unless_lost(data))

    async def event(self, data: bytes) -> None:
        self.events.append(self._unless_lost(data))
        await self.onward.event(self.events[-1])

    def _unless_lost(self, data: bytes) -> Chunk:
        chunk = self._call.chunk(data)
        found = _QUOTE.match(error.message) if (error := chunk.error) else None
        if found and REPLACEMENT in found[2]:
            raise _LostReplyError(int(found[1]), found[2])
        return chunk


class _Discard(Sink):
    def __init__(self) -> None:
        pass

    async def whole(self, head: Head, data: bytes) -> None:
        pass

    async def begin(self, head: Head) -> None:
        pass

    async def event(self, data: bytes) -> None:
        pass


def _with_reasoning(call: Call, reply: bytes, reasoning: str) -> bytes:
    """Returns a whole reply of plain text with this reasoning before it."""
    whole = json.loads(reply)
    if isinstance(call.dialect, Anthropic):
        whole["content"].insert(0, {"type": "thinking", "thinking": reasoning, "signature": ""})
    else:
        whole["choices"][0]["message"]["reasoning_content"] = reasoning
    return json.dumps(whole).encode()


def _prefill_of(call: Call) -> str:
    last = (call.body.get("messages") or [{}])[-1]
    content = last.get("content")
    return content if last.get("role") == "assistant" and isinstance(content, str) else ""


class LoneBytes(Layer):
    per_attempt = True

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        if call.route not in DIALECTS:
            return await onward(call, sink)
        if call.state.notes.get(_UNPARSED):
            return await onward(call.with_field("chat_parser", _NO_PARSER), sink)
        watch = _Watch(sink, call)
        try:
            await onward(call, watch)
        except _LostReplyError as lost:
            if not DIALECTS[call.route].is_chat:
                call.state.notes[_UNPARSED] = True
                record(self.fix_id, "retried", "a reply with an invalid byte, without the parser")
                raise InterruptedCallError("the reply held an invalid byte") from None
            opening = await self._opening(call)
            if call.request.streams:
                await self._end_stream(call, lost, opening, watch)
            else:
                reply = await self._whole_reply(call, lost, opening, onward)
                assert watch.head is not None
                await sink.whole(Head(200, watch.head.headers), reply)
            record(self.fix_id, "repaired", "a reply with an invalid byte")

    async def _opening(self, call: Call) -> bytes:
        """Returns what the template writes at the start of the assistant's turn."""
        reader = Reader(self.link, call)
        options = call.body.get("chat_template_kwargs") or {}
        chat = {"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": options}
        opened = await reader.render(chat) or ""
        closed = await reader.render({**chat, "add_generation_prompt": False}) or ""
        return opened.removeprefix(closed).encode() if opened.startswith(closed) else b""

    async def _end_stream(
        self, call: Call, lost: _LostReplyError, opening: bytes, watch: _Watch
    ) -> None:
        # Some builds quote a prefill too, which a stream leaves out.
        text = self._plain_text(call, lost, opening).removeprefix(_prefill_of(call))
        reasoning, sent = self._streamed(watch)
        has_ended = any(isinstance(part, Finish) for c in watch.events for part in c.content)
        if has_ended or not text.startswith(sent):
            raise self._refusal()
        seen = [chunk.json for chunk in watch.events if sse.has_data(chunk)]
        usage = await self._usage(call, reasoning + text)
        is_cut = usage.generated == call.request.limit
        rest = call.dialect.written(call.body, seen, text.removeprefix(sent), usage, is_cut)
        if not rest:
            raise self._refusal()
        if watch.head is not None:  # the error came before the stream began
            others = [pair for pair in watch.head.headers if pair[0].lower() != "content-type"]
            await watch.onward.begin(Head(200, [*others, ("Content-Type", sse.CONTENT_TYPE)]))
        for event in rest:
            await watch.onward.event(event)

    async def _whole_reply(
        self, call: Call, lost: _LostReplyError, opening: bytes, onward: Relay
    ) -> bytes:
        reasoning = ""
        text = self._plain_text(call, lost, opening)
        if isinstance(call.dialect, Responses):  # no reply can be written for it
            raise self._refusal()
        if lost.position not in (0, len(opening)):  # the parser had read something before it
            reasoning, text = await self._generate_as_a_stream(call, opening, onward)
        usage = await self._usage(call, reasoning + text)
        is_cut = usage.generated == call.request.limit
        reply = b"".join(call.dialect.written(call.body, [], text, usage, is_cut) or ())
        return _with_reasoning(call, reply, reasoning) if reasoning else reply

    async def _generate_as_a_stream(
        self, call: Call, opening: bytes, onward: Relay
    ) -> tuple[str, str]:
        """Returns the reasoning and the text of a second attempt, which may take another turn."""
        streamed = call.with_field("stream", True)
        watch = _Watch(_Discard(), streamed)
        try:
            await onward(streamed, watch)
        except _LostReplyError as lost:
            reasoning, _ = self._streamed(watch)
            return reasoning, self._plain_text(call, lost, opening)
        if watch.head is not None or any(chunk.error for chunk in watch.events):
            raise self._refusal()
        reasoning, text = self._streamed(watch)
        return reasoning, _prefill_of(call) + text

    def _plain_text(self, call: Call, lost: _LostReplyError, opening: bytes) -> str:
        """Reasoning and tool calls are what the parser was for. Neither may pass as text."""
        marks = [name for name, _ in call.dialect.schemas(call.body) if name is not None]
        marks += ["<think>", "</think>"]
        # As when the template has opened the reasoning, and the byte is in that.
        unread = opening[lost.position :].strip()
        begins_in_the_opening = bool(unread) and lost.text.encode().startswith(unread)
        if begins_in_the_opening or any(mark in lost.text for mark in marks):
            raise self._refusal()
        return lost.text

    def _streamed(self, watch: _Watch) -> tuple[str, str]:
        """Returns the reasoning and the text in the events so far, which must hold no call."""
        said = [part for chunk in watch.events for part in chunk.content]
        if not all(isinstance(part, (Reasoning, Text, Finish)) for part in said):
            raise self._refusal()
        reasoning = "".join(part.text for part in said if isinstance(part, Reasoning))
        return reasoning, "".join(part.text for part in said if isinstance(part, Text))

    async def _usage(self, call: Call, text: str) -> Usage:
        """The server gives no count, so the text is read back, with a token for each lost byte."""
        pieces = [piece for piece in text.split(REPLACEMENT) if piece]
        tokens = await Reader(self.link, call).tokenize(pieces, whole=False)
        count = len(tokens) + text.count(REPLACEMENT)
        prompt = await whole_prompt_of(self.link, call)
        return Usage(prompt.size, None, min(count, call.request.limit or count))

    def _refusal(self) -> ApiError:
        record(self.fix_id, "refused", "a reply with an invalid byte")
        message = "The model wrote a byte that is not UTF-8. Send the request again."
        return ApiError(message, code="invalid_model_output")
