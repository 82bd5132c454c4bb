"""Lets a sink that is written for one choice work on each choice of a reply."""

from collections.abc import Callable, Sequence
from typing import Any

from fixserve import Chunk
from fixserve.gateway.backend import Call, Head, Sink, off_loop
from fixserve.protocol import sse
from fixserve.protocol.paths import Body, objects_in


class HoldingSink(Sink):
    """A sink that may hold a part of the reply back until `finish` is called."""

    async def finish(self) -> None:
        raise NotImplementedError


class EachChoice(HoldingSink):
    """Gives each choice of a chat completion to a sink of its own, and joins what those send."""

    def __init__(self, onward: Sink, call: Call, new_sink: Callable[[Sink], HoldingSink]) -> None:
        super().__init__(onward)
        self._call = call
        self._new_sink = new_sink
        self._sinks: dict[int, HoldingSink] = {}
        self._closing_events: list[bytes] = []

    async def whole(self, head: Head, data: bytes) -> None:
        chunk = self._call.chunk(data)
        choices = objects_in((await off_loop(chunk.is_large, lambda: chunk.json)).get("choices"))
        if head.status != 200 or not choices:
            await self.onward.whole(head, chunk)
            return
        edited: list[Any] = []
        for choice in choices:
            kept = KeptReply()
            sink = self._new_sink(kept)
            await sink.whole(head, await off_loop(chunk.is_large, _with_choices, chunk, [choice]))
            await sink.finish()
            edited += self._call.chunk(kept.data).json["choices"]
        await self.onward.whole(head, await off_loop(chunk.is_large, _with_choices, chunk, edited))

    async def event(self, data: bytes) -> None:
        chunk = self._call.chunk(data)
        if not sse.has_data(chunk) and not chunk.is_done:
            await self.onward.event(chunk)
            return
        choices = objects_in(chunk.json.get("choices"))
        if not choices:
            # The usage, an error and the end of the stream come after all that is held.
            self._closing_events.append(chunk)
        for choice in choices:
            index = choice.get("index", 0)
            if index not in self._sinks:
                self._sinks[index] = self._new_sink(self.onward)
            await self._sinks[index].event(_with_choices(chunk, [choice]))

    async def finish(self) -> None:
        for sink in self._sinks.values():
            await sink.finish()
        for event in self._closing_events:
            await self.onward.event(event)


class KeptReply(Sink):
    """Keeps the bytes of a reply that is not streamed."""

    def __init__(self) -> None:
        self.data = b""

    async def whole(self, head: Head, data: bytes) -> None:
        self.data = data


def _with_choices(chunk: Chunk, choices: Sequence[Body]) -> Chunk:
    def edit(reply: Body) -> Body:
        return reply if reply["choices"] == choices else {**reply, "choices": choices}

    return chunk.edited(edit)
