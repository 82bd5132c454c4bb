"""Asks for each choice in turn, so that all but the first find the prompt in the cache."""

import json
from dataclasses import replace
from typing import Any

from fixserve import ApiError, record, refusal
from fixserve.gateway.backend import Call, Head, Layer, Relay, Sink, off_loop
from fixserve.protocol import sse
from fixserve_patches.gateway.choices import MAX_CHOICES, choices_wanted

_RANDOM_SEEDS = (-1, 2**32 - 1)


class Choices(Layer):
    async def is_needed(self, call: Call, count: int) -> bool:
        if count > MAX_CHOICES:
            raise refusal(self.fix_id, "n", f"n must be from 1 to {MAX_CHOICES}, not {count}.")
        return True

    async def relay(self, call: Call, sink: Sink, onward: Relay) -> None:
        count = choices_wanted(call.body) if call.route.endswith("/completions") else 1
        if count == 1 or not await self.is_needed(call, count):
            await onward(call, sink)
            return
        joined = _Joined(sink, call)
        for joined.index in range(count):
            await onward(_one_of(call, joined.index), joined)
            if joined.has_failed:
                return
        record(self.fix_id, "repaired", f"joined {count} choices")
        await joined.finish()


def _one_of(call: Call, index: int) -> Call:
    body = {**call.body, "n": 1}
    if body.get("best_of") == call.body["n"]:  # the best n of n are all of them
        del body["best_of"]
    if type(seed := body.get("seed")) is int and seed not in _RANDOM_SEEDS:
        body["seed"] = seed + index  # as llama-server does
    return replace(call.with_body(body), errand=replace(call.state, notes={}))


class _Joined(Sink):
    """The replies so far, as one. The prompt counts once."""

    def __init__(self, onward: Sink, call: Call) -> None:
        super().__init__(onward)
        self._call = call
        self.index = 0
        self.has_failed = False
        self._head: Head | None = None
        self._is_stream = False
        self._first: dict[str, Any] = {}
        self._choices: list[Any] = []
        self._usages: dict[int, dict[str, Any]] = {}
        self._last_usage_event: dict[str, Any] = {}

    async def whole(self, head: Head, data: bytes) -> None:
        chunk = self._call.chunk(data)
        reply = await off_loop(chunk.is_large, lambda: chunk.json)
        if head.status == 200 and not self._is_stream and "choices" in reply:
            self._head = self._head or head
            self._choices += self._adopt(reply)["choices"]
        elif self._is_stream:
            cause = chunk.error.message if chunk.error else "see the server's log"
            raise ApiError(f"Choice {self.index} failed: {cause}", status=head.status)
        else:
            self.has_failed = True
            await self.onward.whole(head, data)

    async def begin(self, head: Head) -> None:
        if not self._is_stream:
            self._is_stream = True
            await self.onward.begin(head)

    async def event(self, data: bytes) -> None:
        if (chunk := self._call.chunk(data)).is_done:
            return
        if "choices" not in chunk.json:
            self.has_failed |= chunk.error is not None
            await self.onward.event(chunk)
            return
        if (event := self._adopt(chunk.json)).pop("usage", None):
            self._last_usage_event = event
        if event["choices"]:
            await self.onward.event(sse.encode(event))

    async def finish(self) -> None:
        if self._head is not None:
            reply = self._first | {"choices": self._choices} | self._usage()
            await self.onward.whole(self._head, json.dumps(reply).encode())
            return
        if self._usages:
            last = {**self._last_usage_event, "choices": [], **self._usage()}
            await self.onward.event(sse.encode(last))
        await self.onward.event(sse.DONE)

    def _adopt(self, reply: dict[str, Any]) -> dict[str, Any]:
        self._first = self._first or dict(reply)
        reply = reply | {key: self._first[key] for key in ("id", "created") if key in self._first}
        reply["choices"] = [choice | {"index": self.index} for choice in reply["choices"]]
        if reply.get("usage"):
            self._usages[self.index] = reply["usage"]
        return reply

    def _usage(self) -> dict[str, Any]:
        if not (usages := list(self._usages.values())):
            return {}
        name = "completion_tokens" if "completion_tokens" in usages[0] else "output_tokens"
        more = sum(usage.get(name, 0) for usage in usages[1:])
        totals = {key: usages[0].get(key, 0) + more for key in (name, "total_tokens")}
        return {"usage": usages[0] | totals}
