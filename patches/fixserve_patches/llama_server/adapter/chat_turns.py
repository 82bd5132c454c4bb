"""Finds the turns of a prompt, with the server's own template and tokenizer."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar, cast

from fixserve import Scoped
from fixserve.gateway.request import GatewayRequest
from fixserve_patches.llama_server.adapter.reader import Reader
from fixserve_patches.shared.checkpoints.tokens import length, stretch
from fixserve_patches.shared.checkpoints.turns import Message, Turns

T = TypeVar("T")

_TEMPLATE_OPTIONS = ("tools", "chat_template_kwargs", "reasoning_effort")
_ANSWER_SECONDS = 600
# The thread that looks for turns inherits the reader of the request that it works for.
_reader: Scoped[Reader] = Scoped()


class ChatTurns:
    """Knows how one model's template marks turns. The shared logic for that runs in a thread."""

    def __init__(self) -> None:
        self._turns: Turns | None = None
        # The model wants so many tokens before a prompt. `Turns` tokenizes without them.
        self._lead = 0
        self._loop = asyncio.get_running_loop()

    async def find(
        self, request: GatewayRequest, prompt: bytes, reader: Reader
    ) -> tuple[list[int], int | None]:
        """Return the boundaries of a prompt's turns, and the end of its system prompt."""
        # If it stayed set, any task that starts later would keep the request alive.
        with _reader.set(reader):
            return await self._find(request, prompt, reader)

    async def _find(
        self, request: GatewayRequest, prompt: bytes, reader: Reader
    ) -> tuple[list[int], int | None]:
        turns = self._turns
        if turns is None:
            turns = await asyncio.to_thread(Turns, self._render, self._tokenize)
            lead = len(await reader.tokenize("", whole=True))
            if reader.is_reliable:
                self._turns = turns
                self._lead = lead
        boundaries = turns.boundaries(prompt)
        if not request.is_chat:
            return boundaries, None
        chat = request.body
        options = {name: chat[name] for name in _TEMPLATE_OPTIONS if name in chat}
        rest = stretch(prompt, self._lead, length(prompt))
        end = await asyncio.to_thread(turns.system_end, rest, chat["messages"], options)
        return boundaries, end and end + self._lead

    def _render(self, messages: Sequence[Message], **options: Any) -> str:
        reader = cast(Reader, _reader.get())
        return self._wait_for(reader.render({"messages": messages, **options})) or ""

    def _tokenize(self, text: str) -> list[int]:
        reader = cast(Reader, _reader.get())
        return self._wait_for(reader.tokenize(text, whole=False))

    def _wait_for(self, question: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(question, self._loop).result(_ANSWER_SECONDS)
