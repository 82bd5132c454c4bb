"""The layers of `read-ahead`, which have the server read a conversation as its next turn will."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fixserve import ApiError, Chunk
from fixserve.gateway.backend import Layer, Place
from fixserve.gateway.bodies import off_loop, whole_body, with_whole_body
from fixserve.gateway.child_client import ChildClient
from fixserve.gateway.child_process import QUESTION
from fixserve.gateway.request import GatewayRequest, RequestState
from fixserve.gateway.steps import CallNext
from fixserve.journal.reporting import working_on
from fixserve.protocol.chunk import Head
from fixserve.protocol.collecting import events_in, joined_reasoning, joined_text
from fixserve.protocol.events import Finish, ToolCall
from fixserve.protocol.paths import Body, without
from fixserve.records import log_failure
from fixserve_patches.gateway.choices import choices_wanted
from fixserve_patches.shared.history import content, media
from fixserve_patches.shared.messages_extras import COUNT_ONLY
from fixserve_patches.shared.read_ahead import NEXT_MESSAGE, READ_AHEAD

# An agent that goes on by itself, as after a sub-agent's answer, does so sooner.
_IDLE_SECONDS = 0.3
# Nobody reads the reply to a read-ahead. With this head, no step tries to mend it.
_NO_REPLY = Head(409, [])
_RUNS_NO_MODEL = re.compile(r".*/((de)?tokenize|apply-template|(count|input)_tokens)")
_OF_THE_REPLY = ("stream", "stream_options", "max_completion_tokens", "n_predict", "stop")


@dataclass(eq=False)
class Reading:
    """The read-ahead after one reply. `sent` is that reply's request as the server got it.

    A server that cannot notice a new request by itself holds `step` during each of its steps.
    """

    sent: GatewayRequest
    # These are the messages that came before the reply.
    history: Sequence[object] = ()
    reply: content.Message = field(default_factory=dict)
    is_stopped: bool = False
    step: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class _OfRequest:
    """Holds the `reading` that a request was made for. A client's request has none."""

    reading: Reading | None = None


def reading_of(request: GatewayRequest) -> Reading | None:
    """Return the read-ahead that a request was made for, or None for a client's request."""
    return request.state.of_steps.get(_OfRequest).reading


class ReadAhead(Layer):
    """Sends the latest conversation once more while the server is idle, with a next message."""

    def __init__(self, child: ChildClient, fix_id: str) -> None:
        super().__init__(child, fix_id)
        self._running = 0
        self._reading: Reading | None = None
        self._tasks: set[asyncio.Future[None]] = set()

    def applies_to(self, request: GatewayRequest) -> bool:
        return not (_RUNS_NO_MODEL.fullmatch(request.route) or request.body.get(COUNT_ONLY))

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        if READ_AHEAD in request.body:  # only the gateway may ask for that
            request = request.with_body(without(request.body, READ_AHEAD))
        may_go_on = _may_go_on(request)
        chunks: list[Chunk] = []
        self._running += 1
        try:
            await self._stop()
            self.note_arrival(request)
            async for chunk in call_next(request):
                if may_go_on:
                    chunks.append(chunk)
                yield chunk
        finally:  # a client may leave as soon as it has read the last event
            self._running -= 1
            if chunks and request.state.sent and not self._running:
                self._reading = Reading(request.state.sent[-1])
                task = asyncio.ensure_future(self._read(self._reading, request, chunks, call_next))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def note_arrival(self, request: GatewayRequest) -> None:
        """Tell the journal what was read ahead for a request, if the server cannot."""

    async def _stop(self) -> None:
        """End any read-ahead, and wait for the step that it has begun."""
        if (reading := self._reading) is not None:
            reading.is_stopped = True
            async with reading.step:
                self._reading = None

    async def _read(
        self, reading: Reading, request: GatewayRequest, chunks: list[Chunk], call_next: CallNext
    ) -> None:
        working_on.put(None)
        try:
            await asyncio.sleep(_IDLE_SECONDS)
            if reading.is_stopped:
                return
            reading.reply = await off_loop(True, _final_reply_in, chunks)
            if reading.reply and (following := await _next_turn(request, reading)):
                with suppress(ApiError):
                    async with call_next(following) as reply:
                        await reply.collect()
        except Exception as error:
            log_failure("reading ahead", error)
        finally:
            if self._reading is reading:
                self._reading = None


class ReadAheadAttempt(Layer):
    """Lets a read-ahead reach only the run of the model that holds its conversation."""

    place = Place.ATTEMPT

    def applies_to(self, request: GatewayRequest) -> bool:
        return READ_AHEAD in request.body

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        reading = reading_of(request)
        if reading and not reading.is_stopped and request.state.model is reading.sent.state.model:
            await self.read(request, reading, call_next)
        yield request.chunk(b"{}", _NO_REPLY)

    async def read(self, request: GatewayRequest, reading: Reading, call_next: CallNext) -> None:
        """Have the server read the chat. A Python server stops by itself for a new request."""
        await call_next(request).collect()


def _may_go_on(request: GatewayRequest) -> bool:
    """Return whether a request may be cached, and looks like a turn of a conversation."""
    body = request.body
    if not request.is_chat or request.state.is_private or body.get("cache_prompt") is False:
        return False
    return choices_wanted(body) == 1 and not (body.get("response_format") or body.get("logprobs"))


def _final_reply_in(chunks: list[Chunk]) -> content.Message:
    """Return a reply that the user is to answer, or an empty message for any other."""
    events = events_in(chunks)
    if Finish("stop") not in events or any(isinstance(event, ToolCall) for event in events):
        return {}
    reply = {"role": "assistant", "content": joined_text(events)}
    # If the client leaves it out, the next turn reads the reply again, as it would have anyway.
    if reasoning := joined_reasoning(events):
        reply["reasoning_content"] = reasoning
    return reply


async def _next_turn(request: GatewayRequest, reading: Reading) -> GatewayRequest | None:
    """Return the request as it will be with the user's next message, if that can be told."""
    chat = await whole_body(request)
    history = chat.get("messages")
    if not (history and content.is_well_formed(history)) or history[-1]["role"] == "assistant":
        return None
    if any(media.media_in(history)):
        return None
    reading.history = history
    messages = [*history, reading.reply, {"role": "user", "content": NEXT_MESSAGE}]
    following: Body = {**without(chat, *_OF_THE_REPLY), "messages": messages}
    state = RequestState(QUESTION, dialect_of=request.state.dialect_of, model=request.state.model)
    state.of_steps.get(_OfRequest).reading = reading
    request = await with_whole_body(replace(request, state=state), following)
    return request.with_fields(max_tokens=1, **{READ_AHEAD: True})
