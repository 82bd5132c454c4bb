"""Finds out which stop sequence has ended a message, which a chat completion does not tell.

Later builds tell it in their verbose output. On numbered ones the gateway looks for the stop
sequences itself, and ends the request at the first.
"""

from collections.abc import AsyncIterator
from typing import Any

from fixserve import Chunk
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.chat_writer import written_ending
from fixserve.protocol.events import Output, Reasoning, Text, Usage
from fixserve.protocol.paths import Body, at, replaced
from fixserve.protocol.translation import TELL_STOP
from fixserve_patches.llama_server.adapter.instance import chosen_instance
from fixserve_patches.llama_server.adapter.streams import as_stream, as_whole_reply
from fixserve_patches.llama_server.adapter.version import is_numbered
from fixserve_patches.shared.stop_strings import StopStringBuffer

_CHOICE = ("choices", 0)


class StopSequences(Layer):
    """Puts the stop sequence into the choice that it has ended."""

    place = Place.ATTEMPT

    def applies_to(self, request: GatewayRequest) -> bool:
        stops = request.body.get("stop")
        return request.is_chat and bool(request.body.get(TELL_STOP)) and isinstance(stops, list)

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        if not is_numbered(self.backend.version):
            chunks = _told_by_the_server(request, call_next)
        elif request.streams:
            chunks = _cut_by_the_gateway(request, call_next)
        else:
            yield await as_whole_reply(request, _cut_by_the_gateway(as_stream(request), call_next))
            return
        async for chunk in chunks:
            yield chunk


async def _told_by_the_server(request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
    stop = None
    async for chunk in call_next(
        request.with_fields(verbose=True, response_fields=["stopping_word"])
    ):
        stop = at(chunk.json, ("__verbose", "stopping_word")) or stop
        if stop and at(chunk.json, (*_CHOICE, "finish_reason")):
            yield _with_value(chunk, _CHOICE, {**at(chunk.json, _CHOICE), TELL_STOP: stop})
        else:
            yield chunk


async def _cut_by_the_gateway(request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
    """Yield a stream up to its first stop sequence."""
    template = chosen_instance(request).setup.chat_template
    stops = [stop for stop in request.body["stop"] if stop and isinstance(stop, str)]
    # The server's parser takes the template's own tags out, so only the server can see those.
    tags = [
        stop for stop in stops if stop.strip().startswith(("<", "[")) and stop.strip() in template
    ]
    watch = _StopWatch([stop for stop in stops if stop not in tags])
    usage = Usage()
    async with call_next(request.with_fields(stop=tags, timings_per_token=True)) as reply:
        async for chunk in reply:
            delta = at(chunk.json, (*_CHOICE, "delta")) if chunk.head is None else None
            if delta is None:
                yield chunk
                continue
            usage = chunk.usage or usage
            passing = watch.passing(
                delta, is_last=bool(at(chunk.json, (*_CHOICE, "finish_reason")))
            )
            if watch.found is not None:
                break
            yield chunk if passing == delta else _with_value(chunk, (*_CHOICE, "delta"), passing)
    if watch.found is None:
        return
    pieces: list[Output] = [
        Reasoning(passing.get("reasoning_content") or ""),
        Text(passing.get("content") or ""),
    ]
    ending = {"finish_reason": "stop", TELL_STOP: watch.found}
    for event in written_ending(request.body, chunk.json, pieces, usage, ending):
        yield request.chunk(event)


class _StopWatch:
    """Holds back the reasoning and the text that may be the start of a stop sequence."""

    def __init__(self, stops: list[str]) -> None:
        self._buffers = {
            "reasoning_content": StopStringBuffer(stops),
            "content": StopStringBuffer(stops),
        }
        self.found: str | None = None

    def passing(self, delta: Body, *, is_last: bool) -> Body:
        """Return the part of a delta that may go on."""
        passing = dict(delta)
        has_text_ended = is_last or bool(delta.get("tool_calls"))
        has_reasoning_ended = has_text_ended or bool(delta.get("content"))
        for name, has_ended in (
            ("reasoning_content", has_reasoning_ended),
            ("content", has_text_ended),
        ):
            buffer = self._buffers[name]
            given = delta.get(name) or ""
            text = "" if self.found else buffer.take(given, last=has_ended)
            if text != given:
                passing[name] = text
            self.found = self.found or buffer.found
        return passing


def _with_value(chunk: Chunk, place: tuple[str | int, ...], value: Any) -> Chunk:
    return chunk.edited(lambda reply: replaced(reply, place, value))
