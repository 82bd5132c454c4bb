"""Lets a step decide on the ending of a reply, or of each of its choices, before that goes on."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence

from fixserve import Chunk
from fixserve.gateway.bodies import off_loop
from fixserve.protocol.collecting import HeldEnding
from fixserve.protocol.paths import Body, objects_in


class Ending(HeldEnding):
    """An ending that is settled once the server's reply is over. That may ask the server again."""

    async def settle(self) -> Iterable[Chunk]:
        """Return what the client gets in place of the chunks that are held."""
        return self.held


async def with_ending(reply: AsyncIterable[Chunk], ending: Ending) -> AsyncIterator[Chunk]:
    """Yield a reply as `ending` lets it pass, and then what that settles on."""
    async for chunk in reply:
        if chunk.status != 200:
            yield chunk
            continue
        passing = await off_loop(True, ending.add, chunk) if chunk.is_large else ending.add(chunk)
        for passed in passing:
            yield passed
    if ending.held:
        for chunk in await ending.settle():
            yield chunk


async def with_an_ending_for_each_choice(
    reply: AsyncIterable[Chunk], new_ending: Callable[[], Ending]
) -> AsyncIterator[Chunk]:
    """Yield a chat completion of several choices, each of which goes through its own ending."""
    endings: dict[int, Ending] = {}
    # The usage, an error and the end of the stream come after all that is held.
    closing: list[Chunk] = []
    whole = None
    async for chunk in reply:
        if chunk.status != 200 or not chunk.has_data:
            yield chunk
        elif chunk.is_whole:
            whole = chunk
        elif choices := objects_in(chunk.json.get("choices")):
            for choice in choices:
                index = choice.get("index", 0)
                if index not in endings:
                    endings[index] = new_ending()
                for passed in endings[index].add(_with_choices(chunk, [choice])):
                    yield passed
        else:
            closing.append(chunk)
    if whole is not None:
        yield await _settled_whole(whole, new_ending)
    for ending in endings.values():
        if ending.held:
            for chunk in await ending.settle():
                yield chunk
    for chunk in closing:
        yield chunk


async def _settled_whole(chunk: Chunk, new_ending: Callable[[], Ending]) -> Chunk:
    reply = await off_loop(chunk.is_large, lambda: chunk.json)
    settled: list[Body] = []
    for choice in objects_in(reply.get("choices")):
        ending = new_ending()
        alone = await off_loop(chunk.is_large, _with_choices, chunk, [choice])
        await off_loop(chunk.is_large, ending.add, alone)
        for result in await ending.settle():
            settled += result.json["choices"]
    return await off_loop(chunk.is_large, _with_choices, chunk, settled) if settled else chunk


def _with_choices(chunk: Chunk, choices: Sequence[Body]) -> Chunk:
    def edit(reply: Body) -> Body:
        return reply if reply["choices"] == choices else {**reply, "choices": choices}

    return chunk.edited(edit)
