"""Makes the stream of a chat out of raw completions.

Their route knows no chat, so the reply is read here, as it is on the servers in Python.
"""

from collections.abc import AsyncIterator, Iterable
from dataclasses import replace

from fixserve import Chunk
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol import sse
from fixserve.protocol.chat_writer import ChatFields, new_completion
from fixserve.protocol.dialect import error_told_by
from fixserve.protocol.events import Reasoning, Usage
from fixserve.protocol.openai import usage_object, wants_usage
from fixserve.protocol.paths import Body, without
from fixserve.protocol.translation import TELL_STOP
from fixserve_patches.llama_server.adapter.instance import another_in_this_attempt
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.llama_server.adapter.streams import without_conversation
from fixserve_patches.llama_server.adapter.thinking import CLOSE_THOUGHT
from fixserve_patches.shared.tool_calls.reader import Piece
from fixserve_patches.shared.tool_calls.reply_parts import ReplyParts

ROUTE = "/completion"
_ONLY_OF_A_CHAT = (
    *("messages", "tools", "tool_choice", "response_format", "chat_template_kwargs"),
    *("max_tokens", "max_completion_tokens", "response_fields", "verbose", "stream_options"),
    *("reasoning_budget_tokens", "reasoning_budget_start_tag", "reasoning_budget_end_tag"),
)
# These tell of the server's work, and have the same form in a chat.
_PASSED_ON = ("timings", "prompt_progress")


class ChatAsCompletion:
    """The reply to one streamed chat. `target` is that of the server's route for completions.

    A long call comes in pieces only if the client itself `streams`.
    """

    def __init__(
        self,
        request: GatewayRequest,
        target: str,
        server: Reader,
        parts: ReplyParts,
        call_next: CallNext,
        *,
        streams: bool,
    ) -> None:
        self._request = request
        self._target = target
        self._server = server
        self._parts = parts
        self._call_next = call_next
        self._reader = parts.markup.reader(
            parts.fix_id, parts.prompt_end, parts.tool_options, streams=streams
        )
        self._fields = ChatFields(is_stream=True)
        self._common = {**new_completion(request.body), "object": "chat.completion.chunk"}
        body = request.body
        self._budget = 0 if body.get(CLOSE_THOUGHT) else body.get("thinking_budget_tokens")
        self._written: list[int] = []
        self._preserved = list(parts.markup.tags)
        self._has_head = False
        self._has_role = False
        self._is_at_the_budget = self._budget == 0 and parts.starts_in_a_thought

    async def chunks(self, prompt: list[int]) -> AsyncIterator[Chunk]:
        """Yield the chat's chunks. At a budget, a second completion follows the closed thought."""
        # A part of a tag may be a special token too, which the server would leave out.
        sample = await self._server.tokenize(
            self._parts.markup.sample, whole=False, with_pieces=True
        )
        self._preserved += [each["piece"] for each in sample if isinstance(each["piece"], str)]
        if not self._is_at_the_budget:
            async for chunk in self._completion(prompt):
                yield chunk
        if self._is_at_the_budget:
            self._is_at_the_budget = False
            self._budget = None
            self._written += await self._server.tokenize(self._parts.closing, whole=False)
            await self._server.wait_for_the_slot()
            async for chunk in self._completion(prompt, self._parts.closing):
                yield chunk

    async def _completion(self, prompt: list[int], unread: str = "") -> AsyncIterator[Chunk]:
        """Yield what follows the prompt and the reply so far, whose end is still `unread`."""
        earlier = len(self._written)
        async with self._call_next(self._request_for(prompt)) as reply:
            async for chunk in reply:
                if chunk.head is not None and self._has_head:
                    if chunk.is_whole:
                        raise error_told_by(chunk.json, chunk.status)
                elif chunk.head is not None or chunk.error or not chunk.has_data:
                    self._has_head = True
                    yield self._request.chunk(bytes(chunk), chunk.head)
                else:
                    for event in self._events_for(chunk.json, unread):
                        yield event
                    unread = ""
                    if chunk.json.get("stop"):
                        for event in self._ending(chunk, len(prompt), earlier):
                            yield event
                    elif self._is_at_the_budget:
                        return

    def _request_for(self, prompt: list[int]) -> GatewayRequest:
        body = without(self._request.body, *_ONLY_OF_A_CHAT)
        body["prompt"] = [*prompt, *self._written]
        body["preserved_tokens"] = self._preserved
        if self._request.limit is not None:
            body["n_predict"] = max(self._request.limit - len(self._written), 1)
        if isinstance(body.get("stop"), str):
            body["stop"] = [body["stop"]]
        another = without_conversation(another_in_this_attempt(self._request))
        return replace(
            another, route=ROUTE, target=self._target, body=body, bulk=(), large_fields=None
        )

    def _events_for(self, event: Body, unread: str) -> list[Chunk]:
        told = {name: event[name] for name in _PASSED_ON if name in event}
        events = []
        if not self._has_role or "prompt_progress" in told:
            self._has_role = True
            events.append(self._event({"role": "assistant", "content": None}, told))
        pieces = list(self._reader.feed(unread + (event.get("content") or "")))
        if event.get("stop"):
            pieces += self._reader.finish(is_cut=event.get("stop_type") != "eos")
        elif "prompt_progress" not in told:
            self._written += event.get("tokens") or ()
            is_spent = isinstance(self._budget, int) and len(self._written) >= self._budget
            self._is_at_the_budget = is_spent and _ends_in_a_thought(pieces)
        if delta := self._fields.of(pieces):
            events.append(self._event(delta, told))
        return events

    def _ending(self, last: Chunk, prompt_size: int, earlier: int) -> Iterable[Chunk]:
        """Yield the last events. `earlier` tokens of the reply were sent as more of the prompt."""
        event = last.json
        told = {"timings": event["timings"]} if "timings" in event else {}
        reason = "length" if event.get("stop_type") == "limit" else "stop"
        ending = {"finish_reason": self._fields.finish_reason(reason)}
        if event.get("stopping_word") and self._request.body.get(TELL_STOP):
            ending[TELL_STOP] = event["stopping_word"]
        yield self._event({}, told, ending)
        if wants_usage(self._request.body):
            own = last.usage or Usage()
            cached = min(own.cached or 0, prompt_size)
            usage = usage_object(Usage(prompt_size, cached, earlier + (own.generated or 0)))
            yield self._chunk({"choices": [], **self._common, "usage": usage, **told})
        yield self._request.chunk(sse.DONE)

    def _event(self, delta: Body, told: Body, ending: Body | None = None) -> Chunk:
        choice = {"finish_reason": None, "index": 0, "delta": delta, **(ending or {})}
        return self._chunk({"choices": [choice], **self._common, **told})

    def _chunk(self, event: Body) -> Chunk:
        return self._request.chunk(sse.encode(event))


def _ends_in_a_thought(pieces: list[Piece]) -> bool:
    return bool(pieces) and isinstance(pieces[-1], Reasoning)
