"""Asks for each choice in turn, so that all but the first find the prompt in the cache."""

from collections.abc import AsyncIterator
from typing import Any

from fixserve import ApiError, Chunk, record, refusal
from fixserve.gateway.backend import Layer
from fixserve.gateway.bodies import off_loop
from fixserve.gateway.request import GatewayRequest
from fixserve.gateway.steps import CallNext
from fixserve.protocol import sse
from fixserve.protocol.chunk import Head
from fixserve.protocol.paths import Body
from fixserve_patches.gateway.choices import MAX_CHOICES, choices_wanted

_IDENTITY = ("id", "created")
_RANDOM_SEEDS = (-1, 2**32 - 1)


class Choices(Layer):
    """Joins the replies to `n` requests into one."""

    def applies_to(self, request: GatewayRequest) -> bool:
        return request.route.endswith("/completions") and choices_wanted(request.body) > 1

    async def relay(self, request: GatewayRequest, call_next: CallNext) -> AsyncIterator[Chunk]:
        count = choices_wanted(request.body)
        if count > MAX_CHOICES:
            raise refusal(self.fix_id, "n", f"n must be from 1 to {MAX_CHOICES}, not {count}.")
        joined = _JoinedReply(request)
        for index in range(count):
            async for chunk in call_next(_for_one_choice(request, index)):
                for passing in await off_loop(chunk.is_large, joined.add, chunk, index):
                    yield passing
            if joined.has_failed:
                return
        record(self.fix_id, "repaired", f"joined {count} choices")
        for chunk in joined.ending():
            yield chunk


def _for_one_choice(request: GatewayRequest, index: int) -> GatewayRequest:
    body = {**request.body, "n": 1}
    if body.get("best_of") == request.body["n"]:  # the best n of n are all of them
        del body["best_of"]
    seed = body.get("seed")
    if type(seed) is int and seed not in _RANDOM_SEEDS:
        body["seed"] = seed + index  # as llama-server does
    return request.as_another().with_body(body)


class _JoinedReply:
    """The replies so far, as one. The prompt counts once."""

    def __init__(self, request: GatewayRequest) -> None:
        self._request = request
        self.has_failed = False
        self._head: Head | None = None
        self._first: dict[str, Any] = {}
        self._choices: list[Any] = []
        self._usages: dict[int, dict[str, Any]] = {}
        self._last_usage_event: dict[str, Any] = {}

    def add(self, chunk: Chunk, index: int) -> list[Chunk]:
        """Take a chunk of the reply for one choice, and return what the client gets now."""
        if chunk.head is None:
            return self._add_event(chunk, index)
        is_first = self._head is None
        self._head = self._head or chunk.head
        if chunk.head.is_stream:
            return [chunk] if is_first else []
        if self._head.is_stream:
            cause = chunk.error.message if chunk.error else "see the server's log"
            raise ApiError(f"Choice {index} failed: {cause}", status=chunk.status)
        if chunk.status != 200 or "choices" not in chunk.json:
            self.has_failed = True
            return [chunk]
        self._choices += self._as_choice(chunk.json, index)["choices"]
        return []

    def ending(self) -> list[Chunk]:
        """Return the whole reply, or the last events of the stream."""
        if self._head and not self._head.is_stream:
            reply = {**self._first, "choices": self._choices, **self._usage()}
            return [self._request.chunk(sse.encode_json(reply), self._head)]
        events = [sse.DONE]
        if self._usages:
            events.insert(0, sse.encode({**self._last_usage_event, "choices": [], **self._usage()}))
        return [self._request.chunk(event) for event in events]

    def _add_event(self, chunk: Chunk, index: int) -> list[Chunk]:
        if chunk.is_done:
            return []
        if "choices" not in chunk.json:
            if chunk.error:
                self.has_failed = True
            return [chunk]
        event = self._as_choice(chunk.json, index)
        if event.pop("usage", None):
            self._last_usage_event = event
        return [self._request.chunk(sse.encode(event))] if event["choices"] else []

    def _as_choice(self, reply: Body, index: int) -> dict[str, Any]:
        """Return a reply or an event with the first one's id, and with this choice's index."""
        self._first = self._first or dict(reply)
        if reply.get("usage"):
            self._usages[index] = reply["usage"]
        identity: Body = {name: self._first[name] for name in _IDENTITY if name in self._first}
        choices = [{**choice, "index": index} for choice in reply["choices"]]
        return {**reply, **identity, "choices": choices}

    def _usage(self) -> Body:
        if not self._usages:
            return {}
        first, *others = self._usages.values()
        name = "completion_tokens" if "completion_tokens" in first else "output_tokens"
        more = sum(usage.get(name, 0) for usage in others)
        totals = {key: first.get(key, 0) + more for key in (name, "total_tokens")}
        return {"usage": first | totals}
