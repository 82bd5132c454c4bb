"""A reply hook that makes a chat's chunks say each thing once, and its replies complete.

The SDKs join every string of a stream, so a repeated role becomes "assistantassistant".
"""

from collections.abc import Iterator

from fixserve import Chunk, Exchange, ReplyEditor
from fixserve.protocol.openai import Chat
from fixserve.protocol.paths import Body, at, objects_in
from fixserve_patches.shared.history.content import without


def say_each_thing_once(exchange: Exchange) -> ReplyEditor | None:
    request = exchange.request
    return _Once() if request.streams and isinstance(request.dialect, Chat) else None


class _Once(ReplyEditor):
    def __init__(self) -> None:
        self._said: set[object] = set()

    def edit(self, chunk: Chunk) -> Iterator[bytes]:
        may_repeat = chunk.find(b'"assistant"') >= 0 or chunk.find(b'"name"') >= 0
        yield chunk.edited(self._event) if may_repeat else chunk

    def _event(self, event: Body) -> Body:
        choices = objects_in(event.get("choices"))
        edited = [{**c, "delta": self._delta(c)} if c.get("delta") else c for c in choices]
        return event if edited == choices else {**event, "choices": edited}

    def _is_repeated(self, *what: object) -> bool:
        is_repeated = what in self._said
        self._said.add(what)
        return is_repeated

    def _delta(self, choice: Body) -> Body:
        delta, index = dict(choice["delta"]), choice.get("index")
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
