"""Finds out whether a call that begins in an open code block is an example.

From a call's opening mark on, the server's grammar allows only calls, so the model can neither
close the block nor go on. It is asked again without the grammar. If it then leaves the block open,
the first reply stands. If it closes it, what it has written takes the place of the calls.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from fixserve import Chunk, record
from fixserve.gateway.backend import Call, Head, Layer, Relay, Sink, off_loop
from fixserve.protocol import sse
from fixserve.protocol.events import Finish, Reasoning, Text, ToolCall
from fixserve.protocol.paths import Body, at
from fixserve.protocol.sse import json_object
from fixserve_patches.gateway.choices.splitting import HoldingSink
from fixserve_patches.llama_server.adapter.choices import relay_each_choice
from fixserve_patches.llama_server.adapter.instance import instance_of, setup_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.fixes.tool_calls.free_text import free_text_after
from fixserve_patches.shared.history.content import is_cut
from fixserve_patches.shared.tool_calls.cursor import Cursor
from fixserve_patches.shared.tool_calls.examples import end_of_the_code_block
from fixserve_patches.shared.tool_calls.markup import Markup, learn_markup
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.prose import Prose
from fixserve_patches.shared.tool_calls.reader import Tag
from fixserve_patches.shared.tool_calls.recovery import as_text, joined_calls
from fixserve_patches.shared.tool_calls.rewriting import OPENINGS, Said, rewritten

# What takes the place of a reply's calls, and the reason with which it then ends.
_Ending = tuple[list[Said], str]


class CodeBlocks(Layer):
    # Inside an attempt, so that `constraints` checks the calls that come of this like any others.
    per_attempt = True

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        if not await self._may_show_a_call(call):
            await onward(call, sink)
            return

        async def mend(first: _FirstReply) -> _Ending | None:
            return await self._free_ending(call, first, onward)

        await relay_each_choice(call, sink, onward, lambda outer: _FirstReply(outer, call, mend))

    async def _may_show_a_call(self, call: Call) -> bool:
        tool_options = tool_options_of(call.body)
        if not (tool_options.tools and call.dialect.is_chat) or tool_options.requires:
            return False
        # Joined text does not tell where the call stood.
        return call.request.streams or not (await setup_of(self.link, call)).joins_text_around_calls

    async def _free_ending(self, call: Call, first: "_FirstReply", onward: Relay) -> _Ending | None:
        """Return None if the server's calls are meant."""
        record(self.fix_id, "retried", "a call in a code block, without the grammar")
        free = await free_text_after(self.link, call, first.reasoning, first.text, onward)
        if free is None:
            record(self.fix_id, "repaired", "sent the calls in an open code block as text")
            return [*map(as_text, first.calls)], "length" if first.is_limited else "stop"
        fence = first.prose.fence
        assert fence is not None
        end = end_of_the_code_block(fence, Cursor(free.text, 0, len(free.text), is_whole=True))
        if end is None:
            return ([Text(free.text)], "length") if free.is_cut else None
        after = free.text[end:].lstrip(fence.marks[0])
        reader = (await self._markup(call)).reader(self.fix_id, "", tool_options_of(call.body))
        pieces = await off_loop(
            True, lambda: [*reader.feed(after), *reader.finish(is_cut=free.is_cut)]
        )
        said: list[Said] = [Text(free.text.removesuffix(after))]
        said += (_as_given(piece, first.calls) for piece in pieces if not isinstance(piece, Tag))
        has_calls = any(isinstance(piece, ToolCall) for piece in said)
        return said, "length" if free.is_cut else "tool_calls" if has_calls else "stop"

    async def _markup(self, call: Call) -> Markup:
        """Learn from the server's template how its model writes a call."""
        reader, loop = Reader(self.link, call, blame=False), asyncio.get_running_loop()

        def render(messages: list[Any], tools: list[Body] | None) -> str | None:
            if messages[-1]["role"] == "assistant":  # which the server would take for a prefill
                messages = [*messages, {"role": "user", "content": "Go on."}]
            asking = reader.render({"messages": messages, "tools": tools or []})
            return asyncio.run_coroutine_threadsafe(asking, loop).result()

        instance = await instance_of(self.link, call)
        props = await instance.look(self.link, "/props", call.headers)
        source = at(props, ("chat_template_tool_use",)) or at(props, ("chat_template",))
        return await asyncio.to_thread(learn_markup, render, str(source))


def _as_given(piece: Said, calls: Iterable[ToolCall]) -> Said:
    """A call that the server has found too keeps the types that it gave."""
    if not isinstance(piece, ToolCall):
        return piece
    whole = (call for call in calls if not is_cut(call.arguments))
    same = (call for call in whole if _without_types(call) == _without_types(piece))
    found = next(same, piece)
    return ToolCall(None, piece.name, found.arguments, id=piece.id)


def _without_types(call: ToolCall) -> tuple[str, dict[str, str]]:
    arguments = json_object(call.arguments.encode())
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    return call.name, texts


class _FirstReply(HoldingSink):
    """Passes a reply on, but holds it from a first call that stands in a code block."""

    def __init__(
        self, onward: Sink, call: Call, mend: Callable[["_FirstReply"], Awaitable[_Ending | None]]
    ) -> None:
        super().__init__(onward)
        self.prose = Prose()
        self._call = call
        self._mend = mend
        self._head: Head | None = None
        self._passed: list[Chunk] = []
        self._held: list[Chunk] = []
        self._before_call: list[Text | Reasoning] = []
        self._has_called = False
        # A reply that has failed never gets a reason.
        self._reason = ""

    @property
    def text(self) -> str:
        return "".join(event.text for event in self._before_call if type(event) is Text)

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self._before_call if type(event) is Reasoning)

    @property
    def is_limited(self) -> bool:
        return self._reason == "length"

    @property
    def calls(self) -> list[ToolCall]:
        return joined_calls((e for chunk in self._held for e in chunk.content), self.is_limited)

    @property
    def _is_in_doubt(self) -> bool:
        return self._has_called and self.prose.is_in_a_code_block

    async def whole(self, head: Head, data: bytes) -> None:
        self._head = head
        chunk = self._call.chunk(data)
        await off_loop(chunk.is_large, self._hold, chunk)

    async def event(self, data: bytes) -> None:
        if not sse.has_data(chunk := self._call.chunk(data)):
            await self.onward.event(chunk)
            return
        self._hold(chunk)
        if not (self._is_in_doubt or chunk.json.get("type") in OPENINGS):
            held, self._held = self._held, []
            self._passed += held
            for event in held:
                await self.onward.event(event)

    def _hold(self, chunk: Chunk) -> None:
        self._held.append(chunk)
        for event in chunk.content:
            self._has_called |= isinstance(event, ToolCall)
            if isinstance(event, Finish):
                self._reason = event.reason or self._reason
            elif isinstance(event, (Text, Reasoning)) and not self._has_called:
                self._before_call.append(event)
                if type(event) is Text:
                    self.prose.add(event.text)

    async def finish(self) -> None:
        events: Iterable[bytes] = self._held
        if self._is_in_doubt and self._reason and (ending := await self._mend(self)):
            sent = sum(isinstance(e, (Text, Reasoning)) for c in self._passed for e in c.content)
            pieces, reason = ending
            events = rewritten(
                self._passed, self._held, [*self._before_call[sent:], *pieces], reason
            )
        for event in events:
            await (self.onward.whole(self._head, event) if self._head else self.onward.event(event))
