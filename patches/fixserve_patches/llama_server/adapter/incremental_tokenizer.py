"""Finds the tokens of a chat's next turn from those of its last, without reading it all again.

Only the end of the chat is rendered, before and after the new messages. The server's own count of
each prompt then checks the result, and one wrong count ends this for that run of the model.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from fixserve.protocol.paths import Body, objects_in
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.shared.checkpoints.tokens import common_length, length, pack, stretch, unpack

# These decide how a template writes a chat, beside its messages.
_SETTINGS = (
    *("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort", "model"),
    *("response_format", "add_generation_prompt", "reasoning_format", "reasoning_budget"),
)
_SHORTEST = 1024
_OVERLAP = 8
_REMEMBERED = 8


class _KnownChat(NamedTuple):
    settings: list[object]
    messages: Sequence[Body]
    tokens: bytes


class IncrementalTokenizer:
    """Tokenizes only the new turns of a chat that one run of a model has seen before."""

    def __init__(self) -> None:
        self._known: deque[_KnownChat] = deque(maxlen=_REMEMBERED)
        self._is_trusted = True

    def remember(self, chat: Body, tokens: list[int]) -> None:
        """Keep the tokens of a long chat, in place of those of its last turn."""
        if self._is_trusted and len(tokens) >= _SHORTEST:
            if earlier := self._continued_by(chat):
                self._known.remove(earlier)
            messages = objects_in(chat.get("messages"))
            self._known.appendleft(_KnownChat(_settings_of(chat), messages, pack(tokens)))

    def forget(self, *, for_good: bool) -> None:
        """Drop all chats. If that is `for_good`, none is kept from now on."""
        if for_good:
            self._is_trusted = False
        self._known.clear()

    async def tokens_of(self, chat: Body, reader: Reader) -> list[int] | None:
        """Return a chat's tokens, or None if it has to be read whole."""
        earlier = self._continued_by(chat)
        if earlier is None:
            return None
        old = earlier.messages
        added = chat["messages"][len(old) :]
        if not added:
            return unpack(earlier.tokens)
        last_user = _last_index_of("user", old)
        last_call = _last_index_of("assistant", old)
        # Some templates move the system prompt and the tools to the last turn. Short ones show it.
        has_system = old[0].get("role") in ("system", "developer")
        opening = [{**old[0], "content": "A"}] if has_system else []
        if last_call > last_user and all(map(_is_of_a_tool_loop, added)):
            opening.append({"role": "user", "content": "A"})
            return await _with_new_tail(earlier, chat, opening, last_call, reader)
        # Templates write a turn otherwise once the user has begun another, so all of it is read.
        if 2 * last_user < len(old):
            return None
        return await _with_new_tail(earlier, chat, opening, last_user, reader)

    def _continued_by(self, chat: Body) -> _KnownChat | None:
        messages = chat.get("messages")
        if not isinstance(messages, list):
            return None
        settings = _settings_of(chat)
        for known in self._known:
            if known.settings == settings and messages[: len(known.messages)] == known.messages:
                return known
        return None


async def _with_new_tail(
    earlier: _KnownChat, chat: Body, opening: Sequence[Body], start: int, reader: Reader
) -> list[int] | None:
    """Return a chat's tokens, from a short one with `opening` in place of all before `start`."""
    settings = {name: chat[name] for name in _SETTINGS if name in chat and name != "tool_choice"}
    if chat.get("tools"):
        settings["tools"] = chat["tools"][:1]

    async def tokens_of(messages: Sequence[Body]) -> bytes:
        text = await reader.render({**settings, "messages": [*opening, *messages]})
        return pack(await reader.tokenize(text, whole=False) if text else ())

    before, after = await asyncio.gather(
        tokens_of(earlier.messages[start:]), tokens_of(chat["messages"][start:])
    )
    shared = common_length(before, after)
    checked_from = shared - _OVERLAP
    if earlier.messages[start].get("role") == "assistant":
        # A template may number the calls of a turn, so the whole last round has to match.
        opening_length = length(await tokens_of(()))
        checked_from = min(checked_from, opening_length) if opening_length else -1
    if checked_from < 0 or not earlier.tokens.endswith(
        stretch(before, checked_from, length(before))
    ):
        return None
    replaced = stretch(before, shared, length(before))
    return unpack(earlier.tokens.removesuffix(replaced) + stretch(after, shared, length(after)))


def _settings_of(chat: Body) -> list[object]:
    return [chat.get(name) for name in _SETTINGS]


def _last_index_of(role: str, messages: Sequence[Body]) -> int:
    indexes = reversed(range(len(messages)))
    return next((index for index in indexes if messages[index].get("role") == role), 0)


def _is_of_a_tool_loop(message: Body) -> bool:
    return message.get("role") == "tool" or bool(message.get("tool_calls"))
