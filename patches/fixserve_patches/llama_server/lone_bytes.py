"""A byte that is not UTF-8 costs one replacement character, not the whole reply.

It is the parser of chat replies that fails on it. A raw completion can be sent again with a
parser that reads nothing. A chat cannot, but there the error quotes the text that was lost.
"""

import json
import re
import secrets
import time
from typing import Any

from fixserve import ApiError, record
from fixserve.gateway import sse
from fixserve.gateway.backend import Layer
from fixserve.gateway.exchange import Call, Head, InterruptedCallError, Relay, Sink
from fixserve_patches.llama_server.dialects import DIALECTS, Anthropic, Chat
from fixserve_patches.llama_server.prompts import Reader, prompt_of

REPLACEMENT = "\ufffd"
_NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
_SIGN = b'"message":"Failed to parse input at pos '
_QUOTE = re.compile(r"Failed to parse input at pos [0-9]+: (.*)", re.DOTALL)
_UNPARSED = "unparsed"


class _LostReplyError(Exception):
    def __init__(self, text: str) -> None:
        self.text = text


class _Watch(Sink):
    def __init__(self, onward: Sink) -> None:
        super().__init__(onward)
        self.head: Head | None = None
        self.events: list[bytes] = []

    async def whole(self, head: Head, data: bytes) -> None:
        self.head = head
        if _SIGN in data[:100]:
            _raise_if_lost(sse.json_object(data))
        await self.onward.whole(head, data)

    async def event(self, data: bytes) -> None:
        if _SIGN in data[:100]:
            _raise_if_lost(sse.parse(data))
        self.events.append(data)
        await self.onward.event(data)


def _raise_if_lost(reply: dict[str, Any]) -> None:
    found = _QUOTE.match(str(reply.get("error", reply).get("message")))
    if found and REPLACEMENT in found[1]:
        raise _LostReplyError(found[1])


def _prefill_of(call: Call) -> str:
    last = (call.body.get("messages") or [{}])[-1]
    content = last.get("content")
    return content if last.get("role") == "assistant" and isinstance(content, str) else ""


class LoneBytes(Layer):
    per_attempt = True

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        if call.route not in DIALECTS:
            await onward(call, sink)
            return
        if call.errand.notes.get(_UNPARSED):
            await onward(call.with_field("chat_parser", _NO_PARSER), sink)
            return
        watch = _Watch(sink)
        try:
            await onward(call, watch)
        except _LostReplyError as lost:
            if not DIALECTS[call.route].is_chat:
                call.errand.notes[_UNPARSED] = True
                record(self.fix_id, "retried", "a reply with an invalid byte, without the parser")
                raise InterruptedCallError("the reply held an invalid byte") from None
            await self._salvage(call, lost.text, watch)
            record(self.fix_id, "repaired", "a reply with an invalid byte")

    async def _salvage(self, call: Call, text: str, watch: _Watch) -> None:
        dialect = DIALECTS[call.route]
        said = [part for event in watch.events for part in dialect.parts(sse.parse(event))]
        sent = "".join(part.text for part in said if part.kind == "content")
        if call.body.get("stream"):  # some builds quote a prefill too, which a stream leaves out
            text = text.removeprefix(_prefill_of(call))
        tools = [name for name, _ in dialect.schemas(call.body) if name is not None]
        # Reasoning and tool calls are what the parser was for. They must not pass as plain text.
        plain = "</think>" not in text and not any(name in text for name in tools)
        in_order = text.startswith(sent) and all(p.kind in ("content", "reasoning") for p in said)
        if not (plain and in_order and isinstance(dialect, (Chat, Anthropic))):
            record(self.fix_id, "refused", "a reply with an invalid byte")
            message = "The model wrote a byte that is not UTF-8. Send the request again."
            raise ApiError(message, code="invalid_model_output")
        # The server gives no count, so the text is read back, with a token for each lost byte.
        pieces = [piece for piece in text.split(REPLACEMENT) if piece]
        tokens = await Reader(self.link, call).tokenize(pieces, whole=False)
        written, limit = len(tokens) + text.count(REPLACEMENT), dialect.limit(call.body)
        counts = ((await prompt_of(self.link, call)).size, min(written, limit or written))
        cut = counts[1] == limit
        events = [sse.parse(event) for event in watch.events if sse.has_data(event)]
        write = _anthropic if isinstance(dialect, Anthropic) else _chat
        whole, rest = write(call, events, text.removeprefix(sent), counts, cut)
        if not call.body.get("stream"):
            assert watch.head is not None
            await watch.onward.whole(Head(200, watch.head.headers), json.dumps(whole).encode())
            return
        if watch.head is not None:  # the error came before the stream began
            others = [pair for pair in watch.head.headers if pair[0].lower() != "content-type"]
            await watch.onward.begin(Head(200, [*others, ("Content-Type", "text/event-stream")]))
        for event in rest:
            await watch.onward.event(event)


Written = tuple[dict[str, Any], list[bytes]]


def _chat(
    call: Call, seen: list[dict[str, Any]], text: str, counts: tuple[int, int], cut: bool
) -> Written:
    """A whole reply, and the events that end a stream."""
    own = {"id": f"chatcmpl-{secrets.token_hex(16)}", "created": int(time.time())}
    common = own | {"model": call.body.get("model", "")}
    common |= {name: seen[0][name] for name in common} if seen else {}
    ending = {"index": 0, "finish_reason": "length" if cut else "stop"}
    used = {"prompt_tokens": counts[0], "completion_tokens": counts[1], "total_tokens": sum(counts)}
    message = {"role": "assistant", "content": text}
    delta = {"content": text} if seen else message
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "finish_reason": None, "delta": delta}]},
        {"choices": [ending | {"delta": {}}]},
    ]
    if (call.body.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": used})
    events = [sse.encode(chunk | common | {"object": "chat.completion.chunk"}) for chunk in chunks]
    whole = {"object": "chat.completion", "choices": [ending | {"message": message}], "usage": used}
    return whole | common, [*events, b"data: [DONE]\n\n"]


def _anthropic(
    call: Call, seen: list[dict[str, Any]], text: str, counts: tuple[int, int], cut: bool
) -> Written:
    ending = {"stop_reason": "max_tokens" if cut else "end_turn", "stop_sequence": None}
    used = {"input_tokens": counts[0], "output_tokens": counts[1]}
    message = {"id": f"chatcmpl-{secrets.token_hex(16)}", "type": "message", "role": "assistant"}
    message |= {"model": call.body.get("model", "")}
    blocks = [event["content_block"]["type"] for event in seen if "content_block" in event]
    events: list[dict[str, Any]] = []
    if not seen:
        events.append(
            {"type": "message_start", "message": message | {"content": [], "usage": used}}
        )
    if "text" not in blocks:
        block = {"index": len(blocks), "content_block": {"type": "text", "text": ""}}
        events.append({"type": "content_block_start", **block})
        blocks.append("text")
    delta = {"index": blocks.index("text"), "delta": {"type": "text_delta", "text": text}}
    events.append({"type": "content_block_delta", **delta})
    events += ({"type": "content_block_stop", "index": index} for index in range(len(blocks)))
    events += ({"type": "message_delta", "delta": ending, "usage": used}, {"type": "message_stop"})
    whole = {**message, **ending, "content": [{"type": "text", "text": text}], "usage": used}
    return whole, [sse.encode(event, named=True) for event in events]
