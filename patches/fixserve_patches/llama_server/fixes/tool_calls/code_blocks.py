"""Finds out whether a call that begins in an open code block is an example.

From a call's opening mark on, the server's grammar allows only calls, so the model can neither
close the block nor go on. It is asked again without the grammar. If it then leaves the block open,
the first reply stands. If it closes it, what it has written takes the place of the calls.
"""

import json
from collections.abc import AsyncIterator, Iterable
from itertools import takewhile

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol.chat_writer import rewritten_ending
from fixserve.protocol.collecting import (
    call_as_text,
    events_in,
    has_broken_off,
    joined_reasoning,
    joined_text,
)
from fixserve.protocol.events import Event, Output, Reasoning, Text, ToolCall
from fixserve.protocol.sse import json_object
from fixserve_patches.gateway.endings import Ending
from fixserve_patches.llama_server.adapter.choices import reply_with_endings
from fixserve_patches.llama_server.adapter.instance import chosen_instance
from fixserve_patches.llama_server.adapter.template import markup_of
from fixserve_patches.llama_server.fixes.tool_calls.free_text import free_text_after
from fixserve_patches.shared.tool_calls.cursor import Cursor
from fixserve_patches.shared.tool_calls.examples import end_of_the_code_block
from fixserve_patches.shared.tool_calls.options import tool_options_of
from fixserve_patches.shared.tool_calls.prose import Prose
from fixserve_patches.shared.tool_calls.reader import Tag


class CodeBlocks(Layer):
    """Keeps an example of a call from being run."""

    # Here `constraints` checks the calls that come of this like any others.
    place = Place.ATTEMPT

    def applies_to(self, request: GatewayRequest) -> bool:
        options = tool_options_of(request.body)
        if not (request.is_chat and options.tools) or options.requires:
            return False
        # Joined text does not tell where the call stood.
        return request.streams or not chosen_instance(request).setup.joins_text_around_calls

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        reply = reply_with_endings(
            request, call_next, lambda: _CallInDoubt(self, request, call_next)
        )
        async for chunk in reply:
            yield chunk


class _CallInDoubt(Ending):
    """Holds a reply from a first call that stands in a code block, and asks the model again."""

    def __init__(self, layer: Layer, request: GatewayRequest, call_next: CallNext) -> None:
        super().__init__()
        self._child = layer.child
        self._fix_id = layer.fix_id
        self._request = request
        self._call_next = call_next
        self._prose = Prose()
        self._before_call: list[Event] = []
        self._has_called = False

    @property
    def is_holding(self) -> bool:
        return self._has_called and self._prose.is_in_a_code_block

    def note(self, event: Event) -> None:
        if isinstance(event, ToolCall):
            self._has_called = True
        elif isinstance(event, (Text, Reasoning)) and not self._has_called:
            self._before_call.append(event)
            if isinstance(event, Text):
                self._prose.add(event.text)

    async def settle(self) -> list[Chunk]:
        if not (self.is_holding and self.finish_reason):
            return self.held
        free_ending = await self._free_ending()
        if free_ending is None:
            return self.held
        pieces, reason = free_ending
        held = takewhile(lambda event: not isinstance(event, ToolCall), events_in(self.held))
        unsent = [event for event in held if isinstance(event, (Text, Reasoning))]
        return rewritten_ending(self.held, [*unsent, *pieces], reason)

    async def _free_ending(self) -> tuple[list[Output], str] | None:
        """Return what takes the calls' place and the reason to end with, or None if they stand."""
        record(self._fix_id, "retried", "a call in a code block, without the grammar")
        reasoning = joined_reasoning(self._before_call)
        text = joined_text(self._before_call)
        free = await free_text_after(self._child, self._request, reasoning, text, self._call_next)
        if free is None:
            record(self._fix_id, "repaired", "sent the calls in an open code block as text")
            texts: list[Output] = [call_as_text(call) for call in self.calls]
            return texts, "length" if self.is_limited else "stop"
        fence = self._prose.fence
        assert fence is not None
        end = end_of_the_code_block(fence, Cursor(free.text, 0, len(free.text), is_whole=True))
        if end is None:
            return ([Text(free.text)], "length") if free.is_cut else None
        after = free.text[end:].lstrip(fence.marks[0])
        markup = await markup_of(self._child, self._request)
        reader = markup.reader(self._fix_id, "", tool_options_of(self._request.body))
        read = await off_loop(
            True, lambda: [*reader.feed(after), *reader.finish(is_cut=free.is_cut)]
        )
        pieces: list[Output] = [Text(free.text.removesuffix(after))]
        pieces += (_as_given(piece, self.calls) for piece in read if not isinstance(piece, Tag))
        if free.is_cut:
            return pieces, "length"
        has_calls = any(isinstance(piece, ToolCall) for piece in pieces)
        return pieces, "tool_calls" if has_calls else "stop"


def _as_given(piece: Output, calls: Iterable[ToolCall]) -> Output:
    """Return a piece. A call that the server has found too keeps the types that it gave."""
    if not isinstance(piece, ToolCall):
        return piece
    whole = (call for call in calls if not has_broken_off(call))
    same = (call for call in whole if _without_types(call) == _without_types(piece))
    found = next(same, piece)
    return ToolCall(None, piece.name, found.arguments, id=piece.id)


def _without_types(call: ToolCall) -> tuple[str, dict[str, str]]:
    arguments = json_object(call.arguments.encode())
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    return call.name, texts
