"""Where a prompt leaves an earlier one, and the words for why a cache was missed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fixserve.protocol.paths import Body, at, objects_in

# A template's last tokens are always read again, and a cache may keep whole blocks only.
ALLOWANCE = 32
_OPENERS = ("system", "developer")
_OPTIONS = ("chat_template_kwargs", "reasoning_effort")
_SPEAKERS = {"user": "the user's message", "assistant": "the reply", "tool": "a tool's result"}
_SHORTEST_IN_COMMON = 16
_LOSSES = {
    "restart": "the server has restarted since",
    "model": "another model was used in between",
    "off": "the request has turned the cache off",
    "evicted": "evicted for memory",
}


@dataclass(frozen=True)
class Change:
    """With the kind "none" a prompt only goes on. `turn` is then its first with reasoning to lose.

    Turns count the user's messages. They and characters count from 1.
    """

    kind: str
    words: str = ""
    turn: int | None = None
    character: int | None = None


@dataclass(frozen=True)
class Miss:
    """`token` is how many tokens come before the place."""

    kind: str
    cause: str
    turn: int | None = None
    character: int | None = None
    token: int | None = None


NEW = Change("new", "a new conversation")


def lost(interruption: str, reused: int) -> Miss:
    """The tokens are those of an earlier prompt, and the server no longer had them."""
    return Miss(kind := interruption or "evicted", _LOSSES[kind], token=reused)


def rewritten(change: Change, shared: int) -> Miss:
    """The messages are those of an earlier prompt, and the tokens are not."""
    if change.turn:
        cause = f"the template dropped the reasoning of turn {change.turn}"
        return Miss("reasoning", cause, change.turn, token=shared)
    cause = f"the template wrote the same messages otherwise from token {shared + 1}"
    return Miss("template", cause, token=shared)


@dataclass(frozen=True)
class Prompt:
    """A chat in its parts. A raw prompt is all `system`, with no `history`."""

    system: str
    tools: Sequence[Body]
    options: list[object]
    history: Sequence[Body]
    is_chat: bool = True

    @classmethod
    def of_chat(cls, chat: Body) -> "Prompt":
        messages = objects_in(chat.get("messages"))
        count = next((n for n, m in enumerate(messages) if m.get("role") not in _OPENERS), 0)
        system = "\n".join(_text(message.get("content")) for message in messages[:count])
        options = [chat.get(name) or None for name in _OPTIONS]
        return cls(system, objects_in(chat.get("tools")), options, messages[count:])

    @classmethod
    def of_text(cls, prompt: object) -> "Prompt":
        return cls(_text(prompt), [], [], [], is_chat=False)

    def likeness(self, earlier: "Prompt") -> tuple[int, ...]:
        """The highest is that of the prompt which this one follows. All 0 is another's."""
        if self.is_chat != earlier.is_chat:
            return (0,)
        opens_alike = (self.system, self.tools) == (earlier.system, earlier.tools)
        messages, start = self._messages_shared(earlier), _shared(self.system, earlier.system)
        start *= start >= _SHORTEST_IN_COMMON
        return (opens_alike * messages, messages, opens_alike and bool(self.system), start)

    def change_from(self, earlier: "Prompt") -> Change:
        if self.system != earlier.system:
            if not self.is_chat and self.system.startswith(earlier.system):
                return Change("none")
            place = _shared(self.system, earlier.system) + 1
            kind, name = ("system", "system prompt") if self.is_chat else ("prompt", "prompt")
            return Change(kind, f"the {name} changed at character {place}", None, place)
        if change := _change_of_tools(earlier.tools, self.tools):
            return change
        if self.options != earlier.options:
            return Change("options", "the template's options changed")
        if (index := self._messages_shared(earlier)) < len(earlier.history):
            return self._change_at(index, earlier) if index else NEW
        users = [n for n, message in enumerate(earlier.history) if message.get("role") == "user"]
        open_turn = earlier.history[users[-1] :] if users else ()
        is_closed = any(message.get("role") == "user" for message in self.history[index:])
        has_reasoning = is_closed and any(map(_reasoning_in, open_turn))
        return Change("none", turn=len(users) if has_reasoning else None)

    def _messages_shared(self, earlier: "Prompt") -> int:
        if self.history[: len(earlier.history)] == earlier.history:
            return len(earlier.history)
        pairs = enumerate(zip(self.history, earlier.history, strict=False))
        differing = (n for n, (new, old) in pairs if new != old and _parts(new) != _parts(old))
        return next(differing, min(len(self.history), len(earlier.history)))

    def _change_at(self, index: int, earlier: "Prompt") -> Change:
        old = earlier.history[index]
        turn = sum(message.get("role") == "user" for message in earlier.history[: index + 1])
        if index == len(self.history):
            return Change("history", f"the history was cut short in turn {turn}", turn)
        if _parts(new := self.history[index]) in map(_parts, earlier.history[index + 1 :]):
            return Change("history", f"messages were taken out from turn {turn} on", turn)
        if _reasoning_in(old) and not _reasoning_in(new):
            return Change("history", f"the client dropped the reasoning of turn {turn}", turn)
        speaker = _SPEAKERS.get(str(old.get("role")), "a message")
        if (before := _text(old.get("content"))) == (after := _text(new.get("content"))):
            return Change("message", f"{speaker} in turn {turn} changed beside its text", turn)
        place = _shared(before, after) + 1
        words = f"{speaker} in turn {turn} changed at character {place}"
        return Change("message", words, turn, place)


def _change_of_tools(old: Sequence[Body], new: Sequence[Body]) -> Change | None:
    """The order of an object's keys counts too, since a template writes them as they come."""
    before, after = ([json.dumps(tool) for tool in tools] for tools in (old, new))
    if before == after:
        return None
    if sorted(before) == sorted(after):
        return Change("tool order", "the tools came in another order")
    if len(before) != len(after):
        return Change("tools", f"the number of tools went from {len(before)} to {len(after)}")
    index = _shared(before, after)
    how = "came with its keys in another order" if old[index] == new[index] else "changed"
    return Change("tools", f"tool {index + 1} {how}")


def _parts(message: Body) -> tuple[object, ...]:
    """What a template reads of it. A client moves its cache marks from turn to turn."""
    calls = [call.get("function") for call in objects_in(message.get("tool_calls"))]
    return message.get("role"), _text(message.get("content")), _reasoning_in(message), calls


def _reasoning_in(message: Body) -> object:
    own = message.get("reasoning_content") or message.get("reasoning")
    return own or ("</think>" in _text(message.get("content")))


def _text(content: Any) -> str:
    """A part that is no text, such as an image, counts as its JSON."""
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        return "".join(_text(at(part, ("text",)) or part) for part in content)
    return content if isinstance(content, str) else json.dumps(content) if content else ""


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of their common start, by halves, so that slices do the comparing."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
