"""A byte that is not UTF-8 costs one replacement character, not the whole reply.

It is the parser of chat replies that fails on it. A raw completion can be sent again with a
parser that reads nothing. A chat cannot, but there the error quotes the text that was lost.
"""

import json
import re

from fixserve import ApiError, Chunk, record
from fixserve.gateway.backend import Call, Head, InterruptedCallError, Layer, Relay, Sink
from fixserve.protocol import sse
from fixserve.protocol.events import Reasoning, Text, Usage
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.prompts import prompt_of
from fixserve_patches.llama_server.adapter.reader import Reader

REPLACEMENT = "\ufffd"
_NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
_QUOTE = re.compile(r"Failed to parse input at pos [0-9]+: (.*)", re.DOTALL)
_UNPARSED = "unparsed"


class _LostReplyError(Exception):
    def __init__(self, text: str) -> None:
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
        if found and REPLACEMENT in found[1]:
            raise _LostReplyError(found[1])
        return chunk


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
            await self._salvage(call, lost.text, watch)
            record(self.fix_id, "repaired", "a reply with an invalid byte")

    async def _salvage(self, call: Call, text: str, watch: _Watch) -> None:
        said = [part for chunk in watch.events for part in chunk.content]
        sent = "".join(part.text for part in said if isinstance(part, Text))
        if call.request.streams:  # some builds quote a prefill too, which a stream leaves out
            text = text.removeprefix(_prefill_of(call))
        tools = [name for name, _ in call.dialect.schemas(call.body) if name is not None]
        # Reasoning and tool calls are what the parser was for. They must not pass as plain text.
        plain = "</think>" not in text and not any(name in text for name in tools)
        in_order = text.startswith(sent) and {*map(type, said)} <= {Text, Reasoning}
        # The server gives no count, so the text is read back, with a token for each lost byte.
        pieces = [piece for piece in text.split(REPLACEMENT) if piece]
        tokens = await Reader(self.link, call).tokenize(pieces, whole=False)
        count, limit = len(tokens) + text.count(REPLACEMENT), call.request.limit
        usage = Usage((await prompt_of(self.link, call)).size, None, min(count, limit or count))
        seen = [chunk.json for chunk in watch.events if sse.has_data(chunk)]
        is_cut = usage.generated == limit
        rest = call.dialect.written(call.body, seen, text.removeprefix(sent), usage, is_cut)
        if not (plain and in_order and rest):
            record(self.fix_id, "refused", "a reply with an invalid byte")
            message = "The model wrote a byte that is not UTF-8. Send the request again."
            raise ApiError(message, code="invalid_model_output")
        if not call.request.streams:
            assert watch.head is not None
            await watch.onward.whole(Head(200, watch.head.headers), rest[0])
            return
        if watch.head is not None:  # the error came before the stream began
            others = [pair for pair in watch.head.headers if pair[0].lower() != "content-type"]
            await watch.onward.begin(Head(200, [*others, ("Content-Type", sse.CONTENT_TYPE)]))
        for event in rest:
            await watch.onward.event(event)
