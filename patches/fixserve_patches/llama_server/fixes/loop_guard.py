"""Watches a chat's stream for loops, and ends the request at one. The server sends token by token.

After a loop in the reasoning, a second request has the model answer.
"""

import zlib
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial

from fixserve import Chunk, record
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.bodies import whole_body, with_whole_body
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol import sse
from fixserve.protocol.chat_writer import written_endings
from fixserve.protocol.dialect import error_told_by
from fixserve.protocol.events import Event, Finish, Output, Reasoning, Text, ToolCall, Usage
from fixserve.protocol.openai import prefill_of, prefilled
from fixserve.protocol.paths import Body, at, without
from fixserve_patches.llama_server.adapter.continuation import is_constrained
from fixserve_patches.llama_server.adapter.dialects import HAS_FREE_CALLS
from fixserve_patches.llama_server.adapter.instance import another_in_this_attempt, chosen_instance
from fixserve_patches.llama_server.adapter.prompts import choices_of, whole_prompt_of
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.streams import (
    as_stream,
    as_whole_reply,
    can_be_streamed,
    with_prefill,
    without_conversation,
)
from fixserve_patches.llama_server.adapter.template import markup_of
from fixserve_patches.llama_server.adapter.thinking import CLOSE_THOUGHT, budget_fields
from fixserve_patches.shared.loops.repetition import (
    CHECK_EVERY,
    IN_A_CALL,
    IN_AN_ANSWER,
    IN_REASONING,
    LONGEST_PERIOD,
    Bound,
    is_a_loop,
)
from fixserve_patches.shared.loops.watch import CUT, is_guarded
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts

# The server's parser fails with this on a stream whose whole reply it may well read.
_ONLY_IN_A_STREAM = b"Invalid diff"
# The server counts a prefill against the budget, and closes nothing if that ends within it.
_LAST_TOKENS = 2


class LoopGuard(Layer):
    """Ends loops. It asks for a stream in place of a whole reply that is long enough for one."""

    # Here a whole reply that is interrupted simply starts over.
    place = Place.ATTEMPT

    def applies_to(self, request: GatewayRequest) -> bool:
        if not (request.is_chat and is_guarded(request.body)):
            return False
        limit = _limit_of(request)
        has_room = limit is None or limit > IN_REASONING.least
        return has_room and (request.streams or can_be_streamed(request.body))

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        streamed = request if request.streams else as_stream(request)
        parts = None
        if request.body.get(HAS_FREE_CALLS):
            with_calls = without(request.body, "tool_choice")
            parts = ReplyParts.of(self.fix_id, await markup_of(self.child, request), "", with_calls)
        chunks = _GuardedStream(self.child, self.fix_id, streamed, call_next, parts).chunks()
        if not request.streams:
            whole = await as_whole_reply(request, chunks)
            if not (whole.status == 500 and whole.mentions(_ONLY_IN_A_STREAM)):
                yield with_prefill(whole, await whole_body(request))
                return
            chunks = aiter(call_next(request))
        async for chunk in chunks:
            yield chunk


def _limit_of(request: GatewayRequest) -> int | None:
    return chosen_instance(request).setup.token_limit if request.limit is None else request.limit


class _Choice:
    """Follows one choice of a stream. A number for each piece of its text stands for a token.

    `parts` tells a call from the answer, if the stream has both as text.
    """

    def __init__(self, parts: ReplyParts | None) -> None:
        self._parts = parts
        self._answer: list[str] = []
        # This holds for as long as the present run of repeats lasts.
        self._is_in_a_call = False
        self.tokens: list[int] = []
        self.thought: list[str] = []
        self.has_ended = False
        # This is the kind of piece in which it was found to loop.
        self.loops_in: type | None = None
        self._call_began_at = 0

    def add(self, event: Event) -> None:
        if isinstance(event, Finish):
            self.has_ended = True
        elif isinstance(event, (Text, Reasoning, ToolCall)):
            self._add_piece(event)

    def _add_piece(self, piece: Output) -> None:
        text = piece.arguments if isinstance(piece, ToolCall) else piece.text
        self.tokens.append(zlib.crc32(text.encode(errors="replace")))
        if isinstance(piece, Reasoning):
            self.thought.append(text)
        elif isinstance(piece, Text):
            self._answer.append(text)
        elif piece.name:
            self._call_began_at = len(self.tokens)
        if len(self.tokens) % CHECK_EVERY == 0 and is_a_loop(self.tokens, self._bound_for(piece)):
            self.loops_in = type(piece)

    def _bound_for(self, piece: Output) -> Bound:
        """Return the bound for a run that ends with this piece. A run of whole calls is no call."""
        if isinstance(piece, Reasoning):
            return IN_REASONING
        if isinstance(piece, Text):
            return IN_A_CALL if self._repeats_within_a_call() else IN_AN_ANSWER
        is_a_long_call = len(self.tokens) - self._call_began_at > LONGEST_PERIOD
        return IN_A_CALL if is_a_long_call else IN_AN_ANSWER

    def _repeats_within_a_call(self) -> bool:
        if self._parts is None or not is_a_loop(self.tokens, IN_AN_ANSWER):
            self._is_in_a_call = False
        elif not self._is_in_a_call:
            earlier = "".join(self._answer[: -2 * LONGEST_PERIOD])
            self._is_in_a_call = self._parts.is_inside_one_call("".join(self._answer), earlier)
        return self._is_in_a_call


class _GuardedStream:
    """The stream of one request, in which no choice loops for long."""

    def __init__(
        self,
        child: ChildClient,
        fix_id: str,
        request: GatewayRequest,
        call_next: CallNext,
        parts: ReplyParts | None,
    ) -> None:
        self._child = child
        self._fix_id = fix_id
        self._request = request
        self._call_next = call_next
        self._count = choices_of(request.body)
        self._choices: dict[int, _Choice] = defaultdict(partial(_Choice, parts))
        # The client has got this event, whose id all later ones must have.
        self._earlier: Body = {}

    async def chunks(self) -> AsyncIterator[Chunk]:
        """Yield the stream."""
        async for chunk in self._until_a_loop(self._request):
            yield chunk
        if self._count == 1 and self._choices[0].loops_in is Reasoning:
            async for chunk in self._answer_after(self._choices[0]):
                yield chunk
        if cut := [index for index, choice in self._choices.items() if choice.loops_in]:
            generated = sum(len(choice.tokens) for choice in self._choices.values())
            record(self._fix_id, "repaired", CUT.format(generated))
            usage = Usage(await self._prompt_size(), None, generated)
            ending = {"finish_reason": "length"}
            for event in written_endings(self._request.body, self._earlier, cut, ending, usage):
                yield self._request.chunk(event)

    async def _until_a_loop(self, request: GatewayRequest) -> AsyncIterator[Chunk]:
        """Yield a stream until it ends, or until one choice loops and no other goes on."""
        async with self._call_next(request) as reply:
            async for chunk in reply:
                events = () if chunk.head else chunk.content
                if not events:
                    yield chunk
                    continue
                choice = self._choices[getattr(events[0], "choice", 0)]
                if not choice.loops_in:
                    self._earlier = self._earlier or chunk.json
                    for event in events:
                        choice.add(event)
                    yield chunk
                if (choice.loops_in or choice.has_ended) and self._only_loops_are_left():
                    return

    def _only_loops_are_left(self) -> bool:
        choices = self._choices.values()
        are_over = [choice.loops_in or choice.has_ended for choice in choices]
        has_a_loop = any(choice.loops_in for choice in choices)
        return has_a_loop and len(choices) == self._count and all(are_over)

    async def _answer_after(self, choice: _Choice) -> AsyncIterator[Chunk]:
        """Yield the rest of a reply whose thought is closed, as a part of the first stream."""
        used = len(choice.tokens)
        limit = _limit_of(self._request)
        if limit is not None and limit <= used:
            return
        record(self._fix_id, "repaired", f"closed a thought that looped, at token {used}")
        body = await self._with_thought_to_close("".join(choice.thought))
        if limit is not None:
            body = self._request.dialect.limited(body, limit - used)
        second = without_conversation(another_in_this_attempt(self._request))
        as_first = partial(self._as_of_the_first, used, await self._prompt_size())
        choice.loops_in = None
        await Reader(self._child, self._request).wait_for_the_slot()
        async for chunk in self._until_a_loop(await with_whole_body(second, body)):
            if chunk.is_whole:
                raise error_told_by(chunk.json, chunk.status)
            is_opening = at(chunk.json, ("choices", 0, "delta", "role")) and not chunk.content
            if chunk.head is None and not (is_opening or "prompt_progress" in chunk.json):
                yield chunk.edited(as_first) if sse.has_data(chunk) else chunk

    async def _with_thought_to_close(self, thought: str) -> Body:
        """Return the chat that goes on with this thought, with a budget that is all but used up.

        The server cannot go on under a grammar, nor older builds from a thought. The model then
        answers without one.
        """
        chat = await whole_body(self._request)
        setup = chosen_instance(self._request).setup
        if prefill_of(chat) is None and not is_constrained(chat):
            reader = Reader(self._child, self._request, blame=False)
            continued = prefilled(chat, thought, "")
            before = (await reader.render(chat) or "").rstrip()
            after = await reader.render(continued) or ""
            if after.startswith(before) and after.rstrip().endswith(thought.strip()):
                used = len(await reader.tokenize(after.removeprefix(before), whole=False))
                budget = budget_fields(setup, used + _LAST_TOKENS)
                return {**continued, **budget, CLOSE_THOUGHT: True}
        return {**chat, **budget_fields(setup, 0)}

    def _as_of_the_first(self, used: int, prompt_size: int, event: Body) -> Body:
        """Return an event of the second request with the first one's id, and counts for both."""
        if "id" in event:
            event = {**event, "id": self._earlier["id"], "created": self._earlier["created"]}
        dialect = self._request.dialect
        usage = dialect.usage(event)
        if usage is None or usage.prompt is None:
            return event
        too_many = max((usage.cached or 0) - prompt_size, 0)
        return dialect.shifted(event, prompt_size - usage.prompt, -too_many, used)

    async def _prompt_size(self) -> int:
        return (await whole_prompt_of(self._child, self._request)).size or 0
