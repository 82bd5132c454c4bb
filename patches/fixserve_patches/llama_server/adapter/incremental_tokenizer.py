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
from fixserve_patches.shared.checkpoints.tokens import (
    common_length,
    length,
    pack,
    prefix,
    stretch,
    unpack,
)

# What decides how a template writes a chat, beside its messages.
_SETTINGS = ["tools", "tool_choice", "chat_template_kwargs", "reasoning_effort", "model"]
_SETTINGS += ["response_format", "add_generation_prompt", "reasoning_format", "reasoning_budget"]
_SHORTEST = 1024
_OVERLAP = 8
_REMEMBERED = 8


class _Known(NamedTuple):
    settings: list[object]
    messages: Sequence[Body]
    tokens: bytes


class IncrementalTokenizer:
    """Of one run of one model."""

    def __init__(self) -> None:
        self._known: deque[_Known] = deque(maxlen=_REMEMBERED)
        self._is_trusted = True

    def remember(self, chat: Body, tokens: list[int]) -> None:
        if self._is_trusted and len(tokens) >= _SHORTEST:
            if earlier := self._continued_by(chat):
                self._known.remove(earlier)
            settings, messages = [*map(chat.get, _SETTINGS)], objects_in(chat.get("messages"))
            self._known.appendleft(_Known(settings, messages, pack(tokens)))

    def forget(self, *, for_good: bool) -> None:
        self._is_trusted &= not for_good
        self._known.clear()

    async def tokens_of(self, chat: Body, reader: Reader) -> list[int] | None:
        if (earlier := self._continued_by(chat)) is None:
            return None
        if len(chat["messages"]) == len(old := earlier.messages):
            return unpack(earlier.tokens)
        # Templates write a turn otherwise once the user has begun another.
        start = next((n for n in range(len(old))[::-1] if old[n].get("role") == "user"), 0)
        if 2 * start < len(old):
            return None
        # Some move the system prompt and the tools to the latest turn. Short ones show that.
        settings = {
            name: chat[name] for name in _SETTINGS if name in chat and name != "tool_choice"
        }
        settings |= {"tools": chat["tools"][:1]} if chat.get("tools") else {}
        system = [{**old[0], "content": "A"}] * (old[0].get("role") in ("system", "developer"))
        ends = (settings | {"messages": [*system, *m[start:]]} for m in (old, chat["messages"]))
        before, after = await asyncio.gather(*(_tokens(end, reader) for end in ends))
        shared = common_length(before, after)
        replaced = before[len(prefix(before, shared)) :]
        overlap = stretch(before, max(shared - _OVERLAP, 0), shared)
        if shared < _OVERLAP or not earlier.tokens.endswith(overlap + replaced):
            return None
        return unpack(earlier.tokens.removesuffix(replaced) + stretch(after, shared, length(after)))

    def _continued_by(self, chat: Body) -> _Known | None:
        settings, messages = [*map(chat.get, _SETTINGS)], chat.get("messages")
        for known in self._known if isinstance(messages, list) else ():
            start = chat["messages"][: len(known.messages)]
            if known.settings == settings and start == known.messages:
                return known
        return None


async def _tokens(chat: Body, reader: Reader) -> bytes:
    text = await reader.render(chat)
    return pack(await reader.tokenize(text, whole=False) if text else ())
