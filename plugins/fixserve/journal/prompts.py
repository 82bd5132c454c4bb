"""Finds where a prompt first differs from an earlier one, and describes that change."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fixserve.protocol.paths import Body, at, objects_in

_SYSTEM_ROLES = ("system", "developer")
_TEMPLATE_OPTIONS = ("chat_template_kwargs", "reasoning_effort")
_MESSAGE_NAMES = {"user": "the user's message", "assistant": "the reply", "tool": "a tool's result"}
# Unrelated system prompts often share their first few characters.
_MIN_SHARED_CHARACTERS = 16
# To see whether a text is mostly another, so many passages of this length are looked up in it.
_SAMPLES = 8
_SAMPLE_CHARACTERS = 48
# A change may have moved a passage by this much.
_MOST_SHIFT = 512


@dataclass(frozen=True)
class Change:
    """Says how a prompt differs from an earlier one.

    The kind "none" means that the prompt only continues the earlier one. `turn` is then the first
    turn whose reasoning a template might drop, if there is one. Turns count the user's messages.
    Turns and characters count from 1.
    """

    kind: str
    description: str = ""
    turn: int | None = None
    character: int | None = None


NEW_CONVERSATION = Change("new", "a new conversation")


@dataclass(frozen=True)
class Prompt:
    """The parts of a chat that reach the model. A raw prompt is all `system`, with no `history`."""

    system: str
    tools: Sequence[Body]
    options: list[object]
    history: Sequence[Body]
    is_chat: bool = True

    @classmethod
    def of_chat(cls, chat: Body) -> "Prompt":
        messages = objects_in(chat.get("messages"))
        roles = [message.get("role") for message in messages]
        start = next((index for index, role in enumerate(roles) if role not in _SYSTEM_ROLES), 0)
        return cls(
            system="\n".join(_text_of(message.get("content")) for message in messages[:start]),
            tools=objects_in(chat.get("tools")),
            options=[chat.get(name) or None for name in _TEMPLATE_OPTIONS],
            history=messages[start:],
        )

    @classmethod
    def of_text(cls, prompt: object) -> "Prompt":
        return cls(system=_text_of(prompt), tools=[], options=[], history=[], is_chat=False)

    def kinship(self, earlier: "Prompt") -> tuple[int, int]:
        """Return a score that is highest for the earlier prompt whose messages this one has.

        A score of all zeros means that they do not even share the first.
        """
        if self.is_chat != earlier.is_chat:
            return 0, 0
        messages = self._shared_messages(earlier)
        return (messages if self._has_start_of(earlier) else 0), messages

    def likeness(self, earlier: "Prompt") -> tuple[int, ...]:
        """Return a score for a prompt with another first message. All zeros means unrelated."""
        if self.is_chat != earlier.is_chat:
            return (0,)
        characters = _common_prefix_length(self.system, earlier.system)
        return (
            int(self._opens_like(earlier)),
            int(bool(self.system) and self._has_start_of(earlier)),
            int(_is_a_variant(self.system, earlier.system)),
            characters if characters >= _MIN_SHARED_CHARACTERS else 0,
        )

    def _has_start_of(self, earlier: "Prompt") -> bool:
        return self.system == earlier.system and self.tools == earlier.tools

    def _opens_like(self, earlier: "Prompt") -> bool:
        """Return whether the first message is mostly the earlier prompt's first message."""
        if not (self.history and earlier.history):
            return False
        texts = (_text_of(prompt.history[0].get("content")) for prompt in (self, earlier))
        return _is_a_variant(*texts)

    def change_from(self, earlier: "Prompt") -> Change:
        """Return the first difference, in the order in which templates render the parts."""
        if self.system != earlier.system:
            return self._change_of_system(earlier)
        if change := _change_of_tools(earlier.tools, self.tools):
            return change
        if self.options != earlier.options:
            return Change("options", "the template's options changed")
        shared = self._shared_messages(earlier)
        if shared == len(earlier.history):
            return Change("none", turn=self._turn_that_may_lose_reasoning(earlier))
        if shared or self._opens_like(earlier):
            return self._change_of_message(shared, earlier)
        return NEW_CONVERSATION

    def _change_of_system(self, earlier: "Prompt") -> Change:
        if not self.is_chat and self.system.startswith(earlier.system):
            return Change("none")
        place = _common_prefix_length(self.system, earlier.system) + 1
        if self.is_chat:
            return Change("system", f"the system prompt changed at character {place}", None, place)
        return Change("prompt", f"the prompt changed at character {place}", None, place)

    def _turn_that_may_lose_reasoning(self, earlier: "Prompt") -> int | None:
        """Return the earlier prompt's last turn, if it has reasoning and a new turn follows it."""
        starts = [index for index, message in enumerate(earlier.history) if _is_users(message)]
        if not starts:
            return None
        last_turn = earlier.history[starts[-1] :]
        added = self.history[len(earlier.history) :]
        if any(map(_is_users, added)) and any(map(_reasoning_in, last_turn)):
            return len(starts)
        return None

    def _shared_messages(self, earlier: "Prompt") -> int:
        """Return how many leading messages a template would render alike in both."""
        if self.history[: len(earlier.history)] == earlier.history:
            return len(earlier.history)
        for index, (new, old) in enumerate(zip(self.history, earlier.history, strict=False)):
            if new != old and _rendered_parts(new) != _rendered_parts(old):
                return index
        return min(len(self.history), len(earlier.history))

    def _change_of_message(self, index: int, earlier: "Prompt") -> Change:
        turn = sum(1 for message in earlier.history[: index + 1] if _is_users(message))
        if index == len(self.history):
            return Change("history", f"the history was cut short in turn {turn}", turn)
        old = earlier.history[index]
        new = self.history[index]
        if _rendered_parts(new) in map(_rendered_parts, earlier.history[index + 1 :]):
            return Change("history", f"messages were taken out from turn {turn} on", turn)
        if _reasoning_in(old) and not _reasoning_in(new):
            return Change("history", f"the client dropped the reasoning of turn {turn}", turn)
        name = _MESSAGE_NAMES.get(str(old.get("role")), "a message")
        old_text = _text_of(old.get("content"))
        new_text = _text_of(new.get("content"))
        if old_text == new_text:
            return Change("message", f"{name} in turn {turn} changed beside its text", turn)
        place = _common_prefix_length(old_text, new_text) + 1
        return Change("message", f"{name} in turn {turn} changed at character {place}", turn, place)


def _change_of_tools(old: Sequence[Body], new: Sequence[Body]) -> Change | None:
    # They are compared as text, since a template writes an object's keys in the order given.
    before = [json.dumps(tool) for tool in old]
    after = [json.dumps(tool) for tool in new]
    if before == after:
        return None
    if sorted(before) == sorted(after):
        return Change("tool order", "the tools came in another order")
    if len(before) != len(after):
        return Change("tools", f"the number of tools went from {len(before)} to {len(after)}")
    index = _common_prefix_length(before, after)
    how = "came with its keys in another order" if old[index] == new[index] else "changed"
    return Change("tools", f"tool {index + 1} {how}")


def _is_a_variant(text: str, earlier: str) -> bool:
    """Return whether a long text has most of an earlier one, at about the same places."""
    step = len(earlier) // _SAMPLES
    if step < _SAMPLE_CHARACTERS // 2:
        return False
    found = 0
    for start in range(0, _SAMPLES * step, step):
        sample = earlier[start : start + _SAMPLE_CHARACTERS]
        end = start + _SAMPLE_CHARACTERS + _MOST_SHIFT
        if text.find(sample, max(start - _MOST_SHIFT, 0), end) >= 0:
            found += 1
    return 4 * found >= 3 * _SAMPLES


def _is_users(message: Body) -> bool:
    return message.get("role") == "user"


def _rendered_parts(message: Body) -> tuple[object, ...]:
    """Return what a template reads of a message.

    That leaves out a client's cache marks, which move from turn to turn.
    """
    calls = [call.get("function") for call in objects_in(message.get("tool_calls"))]
    return message.get("role"), _text_of(message.get("content")), _reasoning_in(message), calls


def _reasoning_in(message: Body) -> object:
    """Return a message's reasoning field, or else whether its text has reasoning in it."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return reasoning or "</think>" in _text_of(message.get("content"))


def _text_of(content: Any) -> str:
    """Return content as one string. A part that is not text, such as an image, counts as JSON."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        return "".join(_text_of(at(part, ("text",)) or part) for part in content)
    return json.dumps(content) if content else ""


def _common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    # This is a binary search, so that slices do the comparing at C speed.
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
