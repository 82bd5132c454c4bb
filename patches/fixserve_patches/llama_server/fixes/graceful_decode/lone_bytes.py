"""A byte that is not UTF-8 costs one replacement character, not the whole reply.

It is the parser of chat replies that fails on it. A raw completion can be sent again with a
parser that reads nothing. A chat cannot, but there the error quotes the text that was lost. It
does not quote the reasoning before that text, which only a stream gives.
"""

import json
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fixserve import ApiError, Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import AttemptInterruptedError, CallNext
from fixserve.protocol import sse
from fixserve.protocol.chat_writer import written_ending
from fixserve.protocol.chunk import Head
from fixserve.protocol.collecting import events_in, joined_reasoning, joined_text
from fixserve.protocol.events import Finish, Output, Reasoning, Text, ToolCall, Usage
from fixserve.protocol.openai import prefill_of
from fixserve.protocol.paths import Body
from fixserve_patches.llama_server.adapter.dialects import DIALECTS
from fixserve_patches.llama_server.adapter.prompts import whole_prompt_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.streams import as_stream

REPLACEMENT = "\ufffd"
_NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
_QUOTE = re.compile(r"Failed to parse input at pos ([0-9]+): (.*)", re.DOTALL)


class _Loss(NamedTuple):
    """The parser failed on `text`, which begins at byte `position` of the assistant's turn.

    It has a `head` if the error came in place of the whole reply.
    """

    position: int
    text: str
    head: Head | None


@dataclass
class _Parser:
    """Says whether a raw completion has to do without the server's parser."""

    is_off: bool = False


def _loss_told_by(chunk: Chunk) -> _Loss | None:
    error = chunk.error
    found = _QUOTE.match(error.message) if error else None
    return _Loss(int(found[1]), found[2], chunk.head) if found and REPLACEMENT in found[2] else None


class LoneBytes(Layer):
    """Delivers a reply over which the server's parser has failed."""

    place = Place.ATTEMPT

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.route in DIALECTS

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        parser = request.state.of_steps.get(_Parser)
        if parser.is_off:
            request = request.with_fields(chat_parser=_NO_PARSER)
        sent: list[Chunk] = []
        loss = None
        async with call_next(request) as reply:
            async for chunk in reply:
                loss = None if parser.is_off else _loss_told_by(chunk)
                if loss is not None:
                    break
                sent.append(chunk)
                yield chunk
        if loss is None:
            return
        if not request.is_chat:
            parser.is_off = True
            record(self.fix_id, "retried", "a reply with an invalid byte, without the parser")
            raise AttemptInterruptedError("the reply held an invalid byte")
        if request.streams:
            chunks = await self._rest_of_stream(request, loss, sent)
        else:
            chunks = [await self._whole_reply(request, loss, call_next)]
        record(self.fix_id, "repaired", "a reply with an invalid byte")
        for chunk in chunks:
            yield chunk

    async def _rest_of_stream(
        self, request: GatewayRequest, loss: _Loss, sent: Sequence[Chunk]
    ) -> list[Chunk]:
        text = self._plain_text(request, loss, await self._opening(request))
        # Some builds quote a prefill too, which a stream leaves out.
        text = text.removeprefix(prefill_of(request.body) or "")
        events = events_in(sent)
        has_gone_too_far = any(isinstance(event, (ToolCall, Finish)) for event in events)
        if has_gone_too_far or not text.startswith(joined_text(events)):
            raise self._refusal()
        earlier = next((chunk.json for chunk in sent if sse.has_data(chunk)), {})
        usage = await self._usage(request, joined_reasoning(events) + text)
        rest = [Text(text.removeprefix(joined_text(events)))]
        written = written_ending(request.body, earlier, rest, usage, _ending(request, usage))
        chunks = [request.chunk(event) for event in written]
        if loss.head is not None:  # the error came before the stream began
            chunks.insert(0, request.chunk(b"", loss.head.for_success(is_stream=True)))
        return chunks

    async def _whole_reply(
        self, request: GatewayRequest, loss: _Loss, call_next: CallNext
    ) -> Chunk:
        assert loss.head is not None
        opening = await self._opening(request)
        reasoning = ""
        text = self._plain_text(request, loss, opening)
        if loss.position not in (0, len(opening)):  # the parser had read something before it
            reasoning, text = await self._generate_as_a_stream(request, opening, call_next)
        usage = await self._usage(request, reasoning + text)
        pieces: list[Output] = [Reasoning(reasoning), Text(text)] if reasoning else [Text(text)]
        (whole,) = written_ending(request.body, {}, pieces, usage, _ending(request, usage))
        return request.chunk(whole, loss.head.for_success(is_stream=False))

    async def _generate_as_a_stream(
        self, request: GatewayRequest, opening: bytes, call_next: CallNext
    ) -> tuple[str, str]:
        """Return the reasoning and the text of a second attempt, which may take another turn."""
        chunks = await call_next(as_stream(request)).collect()
        events = events_in(chunks)
        if any(isinstance(event, ToolCall) for event in events):
            raise self._refusal()
        if loss := next(filter(None, map(_loss_told_by, chunks)), None):
            return joined_reasoning(events), self._plain_text(request, loss, opening)
        if any(chunk.is_whole or chunk.error for chunk in chunks):
            raise self._refusal()
        return joined_reasoning(events), (prefill_of(request.body) or "") + joined_text(events)

    async def _opening(self, request: GatewayRequest) -> bytes:
        """Return what the template writes at the start of the assistant's turn."""
        reader = Reader(self.child, request)
        options = request.body.get("chat_template_kwargs") or {}
        chat = {"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": options}
        opened = await reader.render(chat) or ""
        closed = await reader.render({**chat, "add_generation_prompt": False}) or ""
        return opened.removeprefix(closed).encode() if opened.startswith(closed) else b""

    def _plain_text(self, request: GatewayRequest, loss: _Loss, opening: bytes) -> str:
        """Return the lost text. Reasoning and tool calls are refused, and never pass as text."""
        tools = [name for name, _ in request.dialect.schemas(request.body) if name is not None]
        marks = [*tools, "<think>", "</think>"]
        # The template may have opened the reasoning, with the byte in that.
        unread = opening[loss.position :].strip()
        begins_in_the_opening = bool(unread) and loss.text.encode().startswith(unread)
        if begins_in_the_opening or any(mark in loss.text for mark in marks):
            raise self._refusal()
        return loss.text

    async def _usage(self, request: GatewayRequest, text: str) -> Usage:
        """Count a reply that the server has not: its text, and a token for each lost byte."""
        pieces = [piece for piece in text.split(REPLACEMENT) if piece]
        tokens = await Reader(self.child, request).tokenize(pieces, whole=False)
        count = len(tokens) + text.count(REPLACEMENT)
        prompt = await whole_prompt_of(self.child, request)
        return Usage(prompt.size, None, min(count, request.limit or count))

    def _refusal(self) -> ApiError:
        record(self.fix_id, "refused", "a reply with an invalid byte")
        message = "The model wrote a byte that is not UTF-8. Send the request again."
        return ApiError(message, code="invalid_model_output")


def _ending(request: GatewayRequest, usage: Usage) -> Body:
    return {"finish_reason": "length" if usage.generated == request.limit else "stop"}
