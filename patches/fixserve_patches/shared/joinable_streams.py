"""A reply hook that keeps a chat's stream from repeating a role, or a tool call's id and name.

The SDKs join every string of a stream, so a repeated role becomes "assistantassistant".
"""

from collections.abc import Iterator

from fixserve import Chunk, Exchange, ReplyEditor
from fixserve.protocol.openai import Chat
from fixserve.protocol.paths import Body, at, objects_in
from fixserve_patches.shared.history.content import without


def say_each_thing_once(exchange: Exchange) -> ReplyEditor | None:
    request = exchange.request
    return _DropRepeats() if request.streams and isinstance(request.dialect, Chat) else None


class _DropRepeats(ReplyEditor):
    def __init__(self) -> None:
        self._seen: set[object] = set()

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        may_repeat = chunk.find(b'"assistant"') >= 0 or chunk.find(b'"name"') >= 0
        yield chunk.edited(self._payload) if may_repeat else chunk

    def _payload(self, payload: Body) -> Body:
        choices = objects_in(payload.get("choices"))
        edited = [self._choice(choice) for choice in choices]
        return payload if edited == choices else {**payload, "choices": edited}

    def _choice(self, choice: Body) -> Body:
        return {**choice, "delta": self._delta(choice)} if choice.get("delta") else choice

    def _is_repeated(self, *key: object) -> bool:
        """Return whether this key has been seen before, and remember it."""
        is_repeated = key in self._seen
        self._seen.add(key)
        return is_repeated

    def _delta(self, choice: Body) -> Body:
        delta = dict(choice["delta"])
        index = choice.get("index")
        if delta.get("role") and self._is_repeated(index):
            del delta["role"]
        if at(delta, ("function_call", "name")) and self._is_repeated(index, "function"):
            delta["function_call"] = without(delta["function_call"], "name")
        if calls := objects_in(delta.get("tool_calls")):
            delta["tool_calls"] = [self._call(index, call) for call in calls]
        return delta

    def _call(self, choice: object, call: Body) -> Body:
        has_name = at(call, ("function", "name"))
        if has_name and self._is_repeated(choice, call.get("index"), call.get("id")):
            return without(call, "id") | {"function": without(call["function"], "name")}
        return call
